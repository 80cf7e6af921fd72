//! Authentication with keys, ssh-agent, certificates and passwords, and the precedence of SSH settings.

use std::{
    process::{Command, Stdio},
    sync::Arc,
    time::Duration,
};

use futures::future::join_all;
use kprov::{
    inventory::Node,
    model::Secret,
    ssh::{Connector, SecretPrompter},
};

use crate::fixtures::*;

fn build_node_with_key(machine: &Machine, key: Option<&str>) -> Node {
    let mut node = machine.build_node();
    node.ssh.key = key.map(|key| machine.directory.get_path(key));
    node
}

/// Starts an ssh-agent with the space-separated key files `keys`, and configures the client to use it.
fn start_agent(directory: &TestDirectory, keys: &str) -> ChildGuard {
    let mut command = Command::new("ssh-agent");
    let agent = ChildGuard(
        command.arg("-Da").arg(directory.get_path("agent")).stdout(Stdio::null()).spawn().unwrap(),
    );
    wait_until("the agent listens", || {
        std::os::unix::net::UnixStream::connect(directory.get_path("agent")).is_ok()
    });
    directory.run_shell(&format!("SSH_AUTH_SOCK=agent ssh-add -q {keys}"));
    directory.write_ssh_config("IdentityAgent DIR/agent");
    agent
}

#[tokio::test]
async fn keys_of_every_type_and_format_authenticate() {
    let machine = Machine::start_with_setup(
        "ssh-keygen -q -N '' -t rsa -b 2048 -f rsa; ssh-keygen -q -N '' -t ecdsa -f '%h ecdsa'
         ssh-keygen -q -N 'pass word' -t rsa -b 2048 -m PEM -f pem; ssh-keygen -q -N '' -t ecdsa -m PKCS8 -f pkcs8
         cat rsa.pub *ecdsa.pub pem.pub pkcs8.pub >authorized; rm pem.pub pkcs8.pub",
        "PubkeyAcceptedAlgorithms rsa-sha2-512,ecdsa-sha2-nistp256",
    );
    for key in ["rsa", "%h ecdsa", "pem", "pkcs8"] {
        let mut node = build_node_with_key(&machine, Some(key));
        node.ssh.passphrase = build_secret_ref(PASSWORD);
        assert_runs_as_root(&create_host(&node)).await;
    }
    assert_permanent_error(&machine.create_host(), "the server accepts publickey; kprov offered /").await;
    assert_permanent_error(
        &create_host(&build_node_with_key(&machine, Some("absent"))),
        "cannot read the SSH key",
    )
    .await;
    assert_permanent_error(
        &create_host(&build_node_with_key(&machine, Some("config"))),
        "is not a private key",
    )
    .await;
}

const ENCRYPT_KEY_COMMAND: &str = "ssh-keygen -q -p -a 1 -N 'pass word' -f id";

#[tokio::test]
async fn a_passphrase_is_prompted_for_once_and_only_for_an_accepted_key() {
    let machine = Machine::start_with_setup(
        &format!("{ENCRYPT_KEY_COMMAND}; ssh-keygen -q -t ed25519 -a 1 -N other -f other"),
        "",
    );
    machine.directory.write_ssh_config("IdentityFile DIR/other\nIdentityFile DIR/id");
    let terminal = MockTerminal::with_answers(&["incorrect", PASSWORD]);
    let connector = terminal.create_connector();
    let hosts = [(); 4].map(|()| connector.create_host(&build_node_with_key(&machine, None)));
    join_all(hosts.iter().map(assert_runs_as_root)).await;
    let prompt = format!("Passphrase for {}: ", machine.directory.get_path("id").display());
    assert_eq!(terminal.prompts(), [prompt.clone(), format!("Incorrect passphrase. {prompt}")]);

    assert_permanent_error(&machine.create_host(), "no terminal").await;
    let mut node = machine.build_node();
    node.ssh.passphrase = build_secret_ref("wrong");
    assert_permanent_error(&create_host(&node), "is wrong").await;

    machine.directory.write_ssh_config("BatchMode yes");
    assert_permanent_error(
        &MockTerminal::with_answers(&[PASSWORD]).create_connector().create_host(&machine.build_node()),
        "no terminal",
    )
    .await;
}

#[tokio::test]
async fn prompt_time_is_excluded_from_the_connect_timeout() {
    struct SlowPrompter;
    impl SecretPrompter for SlowPrompter {
        fn prompt_secret(&self, _: &str) -> Option<Secret> {
            std::thread::sleep(Duration::from_secs(9));
            Some(Secret::new(PASSWORD))
        }
    }
    let machine = Machine::start_with_setup(ENCRYPT_KEY_COMMAND, "");
    machine.directory.write_ssh_config("ConnectTimeout 8");
    assert_runs_as_root(
        &Connector::new(Default::default(), Arc::new(SlowPrompter)).create_host(&machine.build_node()),
    )
    .await;
}

#[tokio::test]
async fn an_rsa_agent_key_is_used_unless_identities_only_excludes_it() {
    let machine =
        Machine::start_with_setup("ssh-keygen -q -N '' -t rsa -b 2048 -f rsa; cp rsa.pub authorized", "");
    let _agent = start_agent(&machine.directory, "id rsa");
    machine.directory.run_shell("rm rsa");
    let node = build_node_with_key(&machine, None);
    assert_runs_as_root(&create_host(&node)).await;

    machine.directory.write_ssh_config("IdentityAgent DIR/agent\nIdentitiesOnly yes");
    assert_permanent_error(&create_host(&node), "offered nothing").await;
    machine
        .directory
        .write_ssh_config("IdentityAgent DIR/agent\nIdentitiesOnly yes\nIdentityFile DIR/rsa.pub");
    assert_runs_as_root(&create_host(&node)).await;

    machine.directory.write_ssh_config("IdentityAgent DIR/gone");
    assert_permanent_error(&create_host(&node), "cannot use the SSH agent").await;
}

#[tokio::test]
async fn the_configured_key_is_offered_before_other_agent_keys() {
    let machine = Machine::start_with_setup(
        "for n in 1 2 3; do ssh-keygen -q -N '' -t ed25519 -f k$n; done",
        "MaxAuthTries 2",
    );
    let _agent = start_agent(&machine.directory, "k1 k2 k3 id");
    machine.directory.run_shell(ENCRYPT_KEY_COMMAND);
    assert_runs_as_root(&machine.create_host()).await;
    assert_permanent_error(
        &create_host(&build_node_with_key(&machine, None)),
        "too many authentication attempts",
    )
    .await;
}

#[tokio::test]
async fn user_certificates_work_from_files_and_the_agent() {
    let machine = Machine::start_with_setup(
        "ssh-keygen -q -N '' -t ed25519 -f ca; ssh-keygen -q -N '' -t rsa -b 2048 -f rsa; : >authorized
         ssh-keygen -q -s ca -I test -n root id.pub rsa.pub",
        "TrustedUserCAKeys DIR/ca.pub",
    );
    let (directory, node_without_key) = (&machine.directory, build_node_with_key(&machine, None));
    assert_runs_as_root(&machine.create_host()).await;
    assert_runs_as_root(&create_host(&build_node_with_key(&machine, Some("rsa")))).await;
    assert_permanent_error(&create_host(&machine.build_node_as("ops")), "with its certificate").await;

    directory.run_shell("mv id-cert.pub for-root");
    directory.write_ssh_config("CertificateFile DIR/for-%r");
    assert_runs_as_root(&machine.create_host()).await;

    let _agent = start_agent(directory, "id");
    directory.write_ssh_config("IdentityAgent DIR/agent\nCertificateFile DIR/for-root");
    assert_runs_as_root(&create_host(&node_without_key)).await;

    directory.run_shell("export SSH_AUTH_SOCK=agent; ssh-add -qD; ssh-add -q rsa");
    directory.write_ssh_config("IdentityAgent DIR/agent");
    assert_runs_as_root(&create_host(&node_without_key)).await;
}

#[tokio::test]
async fn password_and_keyboard_interactive_methods_prompt_once() {
    for method in ["PasswordAuthentication", "KbdInteractiveAuthentication"] {
        let machine = Machine::start(&format!("{method} yes\nPubkeyAuthentication no"));
        let terminal = MockTerminal::with_answers(&[PASSWORD]);
        let connector = terminal.create_connector();
        let hosts = [(); 3].map(|()| connector.create_host(&machine.build_node()));
        join_all(hosts.iter().map(assert_runs_as_root)).await;
        assert_eq!(terminal.prompts(), ["SSH password for root: "]);
        assert_permanent_error(&machine.create_host(), "no terminal").await;
    }
}

#[tokio::test]
async fn a_wrong_password_is_sent_once() {
    let machine = Machine::start("PasswordAuthentication yes\nKbdInteractiveAuthentication yes");
    let mut node = build_node_with_key(&machine, None);
    node.ssh.password = build_secret_ref("wrong");
    let host = create_host(&node);
    assert_permanent_error(&host, "the password was refused").await;
    assert_permanent_error(&host, "the password was refused").await;
    assert_eq!(machine.count_failed_passwords(), 1);
}

#[tokio::test]
async fn a_server_can_require_both_a_key_and_a_password() {
    let machine = Machine::start("PasswordAuthentication yes\nAuthenticationMethods publickey,password");
    let mut node = machine.build_node();
    node.ssh.password = build_secret_ref(PASSWORD);
    assert_runs_as_root(&create_host(&node)).await;
}

#[tokio::test]
async fn inventory_settings_override_ssh_config() {
    let machine = Machine::start_with_setup("mv id key-for-127.0.0.1", "");
    machine.directory.write_file("included", "Match host 127.0.0.1\nUser ops\nIdentityFile DIR/key-for-%h\n");
    machine.directory.write_ssh_config(&format!(
        "Host alias\nHostName 127.0.0.1\nPort {}\nInclude DIR/included",
        machine.port
    ));
    let mut node = build_node_with_key(&machine, None);
    (node.ssh.host, node.ssh.port, node.ssh.user) = (Some("alias".into()), None, None);
    assert_runs_as_root(&create_host(&node)).await;
    node.ssh.user = Some("root".into());
    assert_runs_as_root(&create_host(&node)).await;
    let log = machine.directory.read_file("sshd.log");
    assert!(log.contains("publickey for ops") && log.contains("publickey for root"), "{log}");

    machine.directory.write_ssh_config("Prot 22");
    assert_permanent_error(&create_host(&node), "line 1: Bad configuration option").await;
}

#[tokio::test]
async fn names_that_resemble_options_or_commands_are_rejected() {
    let directory = TestDirectory::new();
    directory.write_ssh_config("");
    let (port, _socket) = reserve_closed_port();
    for name in ["-v", "a b", "$(id)", "a\nb"] {
        let mut nodes = [(); 3].map(|()| directory.build_node(port));
        nodes[0].ssh.host = Some(name.into());
        nodes[1].ssh.user = Some(name.into());
        nodes[2].ssh.jump = Some(name.into());
        for node in &nodes {
            assert_permanent_error(&create_host(node), "cannot be an SSH").await;
        }
    }
}

#[tokio::test]
async fn hardened_algorithm_lists_work_and_a_mismatch_reports_both_lists() {
    let machine = Machine::start("KexAlgorithms ecdh-sha2-nistp384\nCiphers aes256-ctr\nMACs hmac-sha2-256");
    assert_runs_as_root(&machine.create_host()).await;
    machine.directory.write_ssh_config("Ciphers aes128-ctr");
    assert_permanent_error(&machine.create_host(), "the server has aes256-ctr; kprov has aes128-ctr").await;
}

/// Reruns the calling test in a subprocess with `variable` set to `value`, and asserts that it passes.
/// Returns `true` in the subprocess and `false` in the parent.
fn rerun_with_env_var(variable: &str, value: impl AsRef<std::ffi::OsStr>) -> bool {
    const RERUN_ENV_VAR: &str = "KPROV_SSH_TEST_RERUN";
    if std::env::var_os(RERUN_ENV_VAR).is_some() {
        return true;
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    command
        .args(["--exact", std::thread::current().name().unwrap()])
        .env(RERUN_ENV_VAR, "1")
        .env(variable, value);
    let stdout = String::from_utf8(command.output().unwrap().stdout).unwrap();
    assert!(stdout.contains("ok. 1 passed"), "{stdout}");
    false
}

#[tokio::test]
async fn a_missing_ssh_client_is_reported() {
    let directory = TestDirectory::new();
    if rerun_with_env_var("PATH", directory.get_path("empty")) {
        let (port, _socket) = reserve_closed_port();
        assert_permanent_error(&create_host(&directory.build_node(port)), "there is no `ssh`").await;
    }
}

#[tokio::test]
async fn the_agent_socket_is_read_from_ssh_auth_sock() {
    let directory = TestDirectory::new();
    if rerun_with_env_var("SSH_AUTH_SOCK", directory.get_path("agent")) {
        let machine = Machine::start("");
        let _agent = start_agent(&machine.directory, "id");
        std::os::unix::fs::symlink(
            machine.directory.get_path("agent"),
            std::env::var("SSH_AUTH_SOCK").unwrap(),
        )
        .unwrap();
        for setting in ["SSH_AUTH_SOCK", "$SSH_AUTH_SOCK", "${SSH_AUTH_SOCK}"] {
            machine.directory.write_ssh_config(&format!("IdentityAgent {setting}"));
            assert_runs_as_root(&create_host(&build_node_with_key(&machine, None))).await;
        }
    }
}
