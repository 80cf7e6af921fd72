//! Privilege escalation. The test machines set sudo's prompt and bad-password message to German text,
//! so kprov cannot depend on the English defaults.

use std::io::Cursor;

use futures::future::join_all;
use kprov::ssh::Input;

use crate::fixtures::*;

#[tokio::test]
async fn the_password_is_sent_only_when_sudo_prompts() {
    let machine = Machine::start("");
    for user in ["admin", "ops"] {
        let mut node = machine.build_node_as(user);
        node.ssh.sudo_password = build_secret_ref(PASSWORD);
        let output = create_host(&node)
            .capture("id -u; cat", Input::Stream(Box::new(Cursor::new("input"))))
            .await
            .unwrap();
        assert_eq!((output.stdout.as_str(), output.stderr.as_str()), ("0\ninput", ""), "{user}");
    }
}

#[tokio::test]
async fn the_password_is_prompted_for_once_for_all_nodes() {
    let machine = Machine::start("");
    let terminal = MockTerminal::with_answers(&[PASSWORD]);
    let connector = terminal.create_connector();
    assert_runs_as_root(&connector.create_host(&machine.build_node_as("ops"))).await;
    assert!(terminal.prompts().is_empty());
    let hosts = [(); 3].map(|()| connector.create_host(&machine.build_node_as("admin")));
    join_all(hosts.iter().chain(&hosts).map(assert_runs_as_root)).await;
    assert_eq!(terminal.prompts(), ["sudo password for admin: "]);
}

#[tokio::test]
async fn a_wrong_password_is_sent_once_for_concurrent_commands() {
    let machine = Machine::start("");
    let mut node = machine.build_node_as("admin");
    node.ssh.sudo_password = build_secret_ref("wrong");
    let host = create_host(&node);
    for error in join_all((0..5).map(|_| assert_permanent_error(&host, "sudo refused"))).await {
        assert!(error.fix.contains("ssh.sudo_password"));
    }
    assert_permanent_error(&host, "sudo refused").await;
    // PAM logs the wrong password, and may already have logged the unanswered second prompt.
    std::assert_matches!(machine.count_failed_passwords(), 1 | 2);
}

#[tokio::test]
async fn each_privilege_escalation_error_is_reported() {
    let machine = Machine::start("");
    assert_permanent_error(&create_host(&machine.build_node_as("admin")), "no terminal").await;
    assert_permanent_error(&create_host(&machine.build_node_as("locked")), "not available").await;

    let mut node = machine.build_node_as("guest");
    node.ssh.sudo_password = build_secret_ref(PASSWORD);
    assert_permanent_error(&create_host(&node), "not in the sudoers file").await;

    machine.directory.write_file("home/ops/.bashrc", "PATH=/nowhere");
    let error =
        assert_permanent_error(&create_host(&machine.build_node_as("ops")), "cannot become root").await;
    assert!(error.fix.contains("install sudo"), "{error:?}");
}
