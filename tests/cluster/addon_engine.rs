//! How add-ons are validated, applied and compared, on one node.

mod charts;
mod manifests;
mod random_edits;

use serde_json::Value;

use crate::{
    lab::{CURRENT_VERSION, Lab, format_cluster_tables, format_node_table, get_busybox_image},
    subprocess::CommandResult,
};

crate::scenario![
    manifests::a_configuration_file_has_a_redacted_diff,
    random_edits::edited_objects_equal_those_of_a_fresh_apply,
    manifests::a_field_that_leaves_a_manifest_leaves_the_object,
    manifests::controllers_keep_their_fields,
    manifests::whatever_kubectl_accepts_is_applied,
    manifests::a_rejected_addon_is_reported_and_not_applied,
    manifests::a_timeout_names_the_pod_of_the_webhook,
    manifests::a_kustomization_is_built,
    charts::a_first_plan_lists_objects_and_rejections,
    charts::an_upgrade_applies_crds_and_hides_secrets,
    charts::drift_is_repaired_and_controllers_keep_their_fields,
    charts::a_timeout_names_the_pod_of_the_hook,
];

const SETTINGS_FILE: &str = "apiVersion: example.com/v1\nkind: Settings\nlevel: 1\ntoken: hush-one\n";

fn create_lab() -> Lab {
    let lab = Lab::new();
    lab.write_file("settings.yaml", SETTINGS_FILE);
    lab.write_file("other.csv", "hush-one\n");
    set_addons(&lab, "");
    lab.deploy();
    lab
}

/// Replaces the inventory's add-ons with `tables`. The earlier ones keep running.
#[track_caller]
fn set_addons(lab: &Lab, tables: &str) {
    let files = "[apiserver]\nfiles = { '/etc/kubernetes/settings.yaml' = 'settings.yaml', '/etc/kubernetes/other.csv' = 'other.csv' }\n";
    let node = format_node_table("m1", "etcd master worker");
    lab.set_inventory(&format!("{}{files}{node}{tables}", format_cluster_tables(CURRENT_VERSION)));
}

/// Makes `yaml` the only add-on. It is stored in `NAME.yaml`.
#[track_caller]
fn set_manifest_addon(lab: &Lab, name: &str, yaml: &str) {
    lab.write_file(&format!("{name}.yaml"), yaml);
    set_addons(lab, &format!("[[addons]]\nname = '{name}'\nmanifests = ['{name}.yaml']\n"));
}

/// Returns a Deployment whose pods sleep. The other arguments are extra YAML fields, each ending in a comma.
fn format_deployment(name: &str, spec_fields: &str, pod_fields: &str, container_fields: &str) -> String {
    let container = format!(
        "{{{container_fields} name: main, image: '{}', command: [sleep, '9999']}}",
        get_busybox_image()
    );
    format!(
        "---\n{{apiVersion: apps/v1, kind: Deployment, metadata: {{name: {name}}}, spec: {{{spec_fields} selector: {{matchLabels: {{app: {name}}}}}, \
         template: {{metadata: {{labels: {{app: {name}}}}}, spec: {{{pod_fields} terminationGracePeriodSeconds: 0, containers: [{container}]}}}}}}}}\n"
    )
}

/// Returns an autoscaler that keeps the Deployment `name` at two replicas or more.
fn format_autoscaler(name: &str) -> String {
    format!(
        "---\n{{apiVersion: autoscaling/v2, kind: HorizontalPodAutoscaler, metadata: {{name: {name}}}, \
         spec: {{minReplicas: 2, maxReplicas: 4, scaleTargetRef: {{apiVersion: apps/v1, kind: Deployment, name: {name}}}}}}}\n"
    )
}

/// Returns a CRD for `kind` in the group `example.com`. `properties` is the YAML map of its fields.
fn format_crd(kind: &str, scope: &str, properties: &str) -> String {
    let plural = kind.to_lowercase() + "s";
    format!(
        "---\n{{apiVersion: apiextensions.k8s.io/v1, kind: CustomResourceDefinition, metadata: {{name: {plural}.example.com}}, \
         spec: {{group: example.com, scope: {scope}, names: {{kind: {kind}, plural: {plural}}}, \
         versions: [{{name: v1, served: true, storage: true, schema: {{openAPIV3Schema: {{type: object, properties: {properties}}}}}}}]}}}}\n"
    )
}

#[track_caller]
fn get_object(lab: &Lab, object: &str) -> Value {
    lab.run_kubectl(&format!("get {object} -o json")).assert_success().json()
}

#[track_caller]
fn assert_plan_is_empty(lab: &Lab) {
    lab.run_kprov("plan lab.toml --exit-code").assert_success();
}

/// Deploys with confirmation, and asserts that no change remains. Returns the output of the plan before.
#[track_caller]
fn plan_and_deploy(lab: &Lab) -> CommandResult {
    let plan = lab.run_kprov("plan lab.toml --exit-code").assert_exit_status(3);
    lab.run_kprov("deploy lab.toml --yes").assert_success();
    assert_plan_is_empty(lab);
    plan
}

/// Returns the text of every journal.
fn read_journals(lab: &Lab) -> String {
    let entries = walkdir::WalkDir::new(lab.path(".local/state/kprov")).into_iter().flatten();
    let paths = entries
        .map(walkdir::DirEntry::into_path)
        .filter(|path| path.extension().is_some_and(|extension| extension == "jsonl"));
    paths.map(|path| std::fs::read_to_string(path).unwrap()).collect()
}
