//! Host key verification: known_hosts patterns, revocation lists and host certificates.

use crate::fixtures::*;

const STRICT: &str = "StrictHostKeyChecking yes";

/// Writes `template` to `file`, replacing `NAME` with `[127.0.0.1]:PORT` and `<key>` with the contents of `key.pub`.
fn write_known_hosts(machine: &Machine, file: &str, template: &str) {
    let mut text = template.replace("NAME", &format!("[127.0.0.1]:{}", machine.port));
    for key in ["host", "id", "ca", "ecdsa", "rsa"] {
        text = text.replace(&format!("<{key}>"), machine.directory.read_file(&format!("{key}.pub")).trim());
    }
    std::fs::write(machine.directory.get_path(file), text).unwrap();
}

#[tokio::test]
async fn a_new_host_key_is_recorded_once_in_openssh_format() {
    let machine = Machine::start("");
    let lookup_command = format!("ssh-keygen -F '[127.0.0.1]:{}' -f", machine.port);
    let key = machine.directory.run_shell("cut -d' ' -f2 host.pub");
    for (hash, expected_prefix) in [("no", "[127.0.0.1]"), ("yes", "|1|")] {
        machine.directory.write_ssh_config(&format!("HashKnownHosts {hash}"));
        write_known_hosts(&machine, "known_hosts", "192.0.2.1 <id>");
        assert_runs_as_root(&machine.create_host()).await;
        assert_runs_as_root(&machine.create_host()).await;
        let recorded = machine.directory.read_file("known_hosts");
        assert!(
            matches!(recorded.lines().collect::<Vec<_>>()[..], [_, new_line] if new_line.starts_with(expected_prefix)),
            "{recorded}"
        );
        assert!(machine.directory.run_shell(&format!("{lookup_command} known_hosts")).contains(key.trim()));
    }

    let mut node = machine.build_node();
    node.ssh.known_hosts = Some(machine.directory.get_path("new/directory/hosts"));
    assert_runs_as_root(&create_host(&node)).await;
    assert!(
        machine.directory.run_shell(&format!("{lookup_command} new/directory/hosts")).contains(key.trim())
    );
    node.ssh.known_hosts = Some(machine.directory.get_path("new"));
    assert_permanent_error(&create_host(&node), "Is a directory").await;
}

#[tokio::test]
async fn a_changed_host_key_is_rejected_with_a_working_fix_command() {
    let machine = Machine::start("");
    machine.directory.write_ssh_config("StrictHostKeyChecking no");
    write_known_hosts(&machine, "known_hosts", "# comment\n\nNAME <id>\n");
    let host = machine.create_host();
    let error = assert_permanent_error(&host, "known_hosts line 3").await;
    assert_eq!(machine.count_logins(), 0);
    machine.directory.run_shell(error.fix.split('`').nth(1).unwrap());
    assert_runs_as_root(&host).await;
}

#[tokio::test]
async fn known_hosts_patterns_match_as_in_openssh() {
    let machine = Machine::start("");
    machine.directory.write_ssh_config(STRICT);
    for template in [
        "not a line\n\t other,NAME\t<host>\r\n",
        "NAME <id>\nNAME <host>",
        "[127.0.?.*]:* <host>",
        "*,!192.0.2.* <host>",
        "127.0.0.1 <host>",
    ] {
        write_known_hosts(&machine, "known_hosts", template);
        assert_runs_as_root(&machine.create_host()).await;
    }
    for (template, expected_message) in [
        ("", "is not known"),
        ("#NAME <host>", "is not known"),
        ("*,!*127.0.0.1* <host>", "is not known"),
        ("[127.0.0.1]:1 <host>", "is not known"),
        ("127.0.0.1 <id>", "is not known"),
        ("127.0.0.1 <host>\nNAME <id>", "has changed"),
        ("NAME <host>\n@revoked * <host>", "line 2 revokes"),
    ] {
        write_known_hosts(&machine, "known_hosts", template);
        assert_permanent_error(&machine.create_host(), expected_message).await;
    }
}

#[tokio::test]
async fn aliases_hashed_names_and_additional_files_are_supported() {
    let machine = Machine::start("");
    write_known_hosts(&machine, "second file", "blue <host>\n");
    machine.directory.run_shell("ssh-keygen -q -H -f 'second file'");
    for files_option in
        ["UserKnownHostsFile DIR/absent \"DIR/second file\"", "GlobalKnownHostsFile \"DIR/second file\""]
    {
        machine.directory.write_ssh_config(&format!("{STRICT}\n{files_option}\nHostKeyAlias blue"));
        assert_runs_as_root(&machine.create_host()).await;
        machine.directory.write_ssh_config(&format!("{STRICT}\n{files_option}"));
        assert_permanent_error(&machine.create_host(), "is not known").await;
    }
}

#[tokio::test]
async fn the_recorded_host_key_algorithm_is_negotiated() {
    let machine = Machine::start_with_setup(
        "ssh-keygen -q -N '' -t ecdsa -f ecdsa; ssh-keygen -q -N '' -t rsa -b 2048 -f rsa",
        "HostKey DIR/ecdsa\nHostKey DIR/rsa",
    );
    machine.directory.write_ssh_config(STRICT);
    for template in ["NAME <ecdsa>", "NAME <rsa>"] {
        write_known_hosts(&machine, "known_hosts", template);
        assert_runs_as_root(&machine.create_host()).await;
    }
}

#[tokio::test]
async fn revocation_lists_apply_in_text_and_krl_format() {
    let machine = Machine::start_with_setup(
        "ssh-keygen -q -k -f host.krl host.pub; ssh-keygen -q -k -f id.krl id.pub",
        "",
    );
    for format in ["pub", "krl"] {
        machine.directory.write_ssh_config(&format!("RevokedHostKeys DIR/host.{format}"));
        assert_permanent_error(&machine.create_host(), "is revoked").await;
        machine.directory.write_ssh_config(&format!("RevokedHostKeys DIR/id.{format}"));
        assert_runs_as_root(&machine.create_host()).await;
    }
}

/// Starts a machine with a host certificate from a trusted CA. `options` are passed to `ssh-keygen -s`.
fn start_with_host_certificate(options: &str) -> Machine {
    let sign_script =
        format!("ssh-keygen -q -N '' -t ed25519 -f ca; ssh-keygen -q -s ca -I test -h {options} host.pub");
    let machine = Machine::start_with_setup(&sign_script, "HostCertificate DIR/host-cert.pub");
    machine.directory.write_ssh_config(STRICT);
    write_known_hosts(&machine, "known_hosts", "@cert-authority 127.0.0.* <ca>");
    machine
}

#[tokio::test]
async fn host_certificates_are_verified_against_the_ca() {
    let machine = start_with_host_certificate("-n 127.0.0.1");
    assert_runs_as_root(&machine.create_host()).await;
    for (template, expected_message) in [
        ("@cert-authority * <id>", "is not known"),
        ("@cert-authority *.example.com <ca>", "is not known"),
        ("@cert-authority * <ca>\n@revoked * <ca>", "is revoked"),
    ] {
        write_known_hosts(&machine, "known_hosts", template);
        assert_permanent_error(&machine.create_host(), expected_message).await;
    }
    assert_permanent_error(
        &start_with_host_certificate("-n w1.example.com").create_host(),
        "it is for w1.example.com",
    )
    .await;
    assert_permanent_error(
        &start_with_host_certificate("-n 127.0.0.1 -V -2d:-1d").create_host(),
        "has expired",
    )
    .await;
}
