//! The resource limits on the templates and expressions of custom roles.

use std::{fs, process::Command};

use crate::{
    fixtures::EXAMPLE_INVENTORY,
    subprocess::{self, CommandResult},
};

const FILE_ROLE: &str = "[[parts]]\nname = 'a'\nfiles = [{ path = '/srv/a', template = 'a.json' }]\n";
const STEP_LIMIT_ERROR: &str = "exceeds the limit of 5000000 template steps";
const NESTED_LOOPS: &str = "{% for a in range(9999) %}{% for b in range(9999) %}{% for c in range(9999) %}\
                            {% endfor %}{% endfor %}{% endfor %}";

/// Runs `kprov validate` under CPU and memory limits, so that a regression cannot exhaust the host.
fn validate_role(role_toml: &str, template: &str) -> CommandResult {
    let directory = tempfile::tempdir().unwrap();
    let role_directory = directory.path().join("roles/custom");
    fs::create_dir_all(&role_directory).unwrap();
    fs::write(role_directory.join("role.toml"), role_toml).unwrap();
    fs::write(role_directory.join("a.json"), template).unwrap();
    fs::write(role_directory.join("loops"), NESTED_LOOPS).unwrap();
    let inventory = EXAMPLE_INVENTORY.replace("[\"worker\"]", "['worker', 'custom']");
    fs::write(directory.path().join("inventory.toml"), inventory).unwrap();
    let mut command = Command::new("prlimit");
    command.args(["--cpu=20", "--data=2000000000"]).arg(subprocess::get_kprov_path());
    subprocess::run_command(
        command.args(["validate", "inventory.toml"]).current_dir(&directory).env("HOME", directory.path()),
    )
}

/// A template that assigns `expression` to `x` 40 times, and then renders `suffix`.
fn repeat_assignment(expression: &str, suffix: &str) -> String {
    format!("{{% set x = 'abcdefgh' * 100 %}}{}{suffix}", format!("{{% set x = {expression} %}}").repeat(40))
}

#[test]
fn unbounded_loops_exceed_the_step_limit() {
    validate_role(FILE_ROLE, &format!("\n{NESTED_LOOPS}"))
        .assert_exit_status(2)
        .assert_contains("custom/a.json")
        .assert_contains(STEP_LIMIT_ERROR)
        .assert_contains("line 2");
    validate_role(FILE_ROLE, "{% include 'custom/loops' %}")
        .assert_exit_status(2)
        .assert_contains(STEP_LIMIT_ERROR);
    validate_role(&FILE_ROLE.replace("/srv/a", NESTED_LOOPS), "")
        .assert_exit_status(2)
        .assert_contains(STEP_LIMIT_ERROR);
}

#[test]
fn exponential_values_exceed_the_step_limit() {
    for (expression, suffix) in [
        ("x ~ x", ""),
        ("x + x", ""),
        ("[x, x] | join", ""),
        ("[x, x]", "{{ x | tojson }}"),
        ("[x, x]", "{{ x }}"),
    ] {
        validate_role(FILE_ROLE, &repeat_assignment(expression, suffix))
            .assert_exit_status(2)
            .assert_contains(STEP_LIMIT_ERROR);
    }
}

#[test]
fn a_value_that_contains_itself_exceeds_the_depth_limit() {
    let template = "{% set cycle = namespace() %}{% set cycle.next = cycle %}{{ cycle }}";
    validate_role(FILE_ROLE, template).assert_exit_status(2).assert_contains("limit of 100 nesting levels");
}

#[test]
fn metered_filters_keep_their_arguments_and_results() {
    for comparison in [
        "[{'a': 1}, {'a': 2}] | join('-', attribute='a') == '1-2'",
        r"[1] | tojson(indent=1) == '[\n 1\n]'",
        "[1] | tojson is safe",
        "12 | string == '12'",
        "range(3) | map('string') | join == '012'",
    ] {
        validate_role(
            FILE_ROLE,
            &format!("{{% if not ({comparison}) %}}{{{{ undefined_name }}}}{{% endif %}}"),
        )
        .assert_success();
    }
}

#[test]
fn unbounded_recursion_exceeds_the_recursion_limit() {
    for template in ["{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "{% include 'custom/a.json' %}"] {
        validate_role(FILE_ROLE, template).assert_exit_status(2).assert_contains("recursion limit");
    }
}

#[test]
fn expressions_in_role_toml_have_limits() {
    let role_with_each = FILE_ROLE.replace("'/srv/a'", "'/srv/{{ item }}', each = 'range(10001)'");
    validate_role(&role_with_each, "")
        .assert_exit_status(2)
        .assert_contains("range(10001) exceeds the limit of 10000 items");
    let role_with_when = format!("{FILE_ROLE}when = \"(['x' * 9999999] * 9999) | join\"\n");
    validate_role(&role_with_when, "").assert_exit_status(2).assert_contains(STEP_LIMIT_ERROR);
}

#[test]
fn a_template_with_a_line_for_each_node_of_the_largest_cluster_renders() {
    let template = "{% for n in range(10000) %}{{ node.address }} {{ node.name ~ '-' ~ n }}\n{% endfor %}";
    validate_role(FILE_ROLE, template).assert_success();
}

#[test]
fn role_toml_may_have_cr_line_ends() {
    validate_role(&FILE_ROLE.replace('\n', "\r"), "{{ node.missing }}")
        .assert_exit_status(2)
        .assert_contains("custom/a.json");
}
