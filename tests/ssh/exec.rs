//! Script execution: exit status, input, output, environment and concurrent sessions.

use std::{io::Cursor, sync::Arc};

use futures::future::join_all;
use kprov::{
    model::Digest,
    ssh::{Host, Input, Output},
};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex, sink};
use tokio_util::task::AbortOnDropHandle;

use crate::fixtures::*;

#[tokio::test]
async fn capture_returns_exit_status_stdout_and_stderr() {
    let machine = Machine::start("");
    let host = machine.create_host();
    let output = host.capture("printf out; printf 'é' >&2; exit 3 # comment", Input::None).await.unwrap();
    assert_eq!(output, Output { status: 3, stdout: "out".into(), stderr: "é".into() });
    assert_eq!(run_script(&host, "").await, "");
    assert_eq!(host.capture("kill -9 $$", Input::None).await.unwrap().status, 137);
    assert_eq!(machine.count_logins(), 1);
    assert_eq!(machine.directory.read_file("sudo.log"), "", "root needs no sudo");
}

#[tokio::test]
async fn scripts_get_the_same_environment_with_every_login_shell() {
    let machine = Machine::start("SetEnv LC_ALL=xx_XX.UTF-8 https_proxy=http://192.0.2.9");
    let noisy_bashrc = "echo hello; printf oops >&2; umask 077; cd /usr; set -x; false\n";
    machine.directory.write_file("home/root/.bashrc", noisy_bashrc);
    machine.directory.write_file("home/ops/.bashrc", noisy_bashrc);
    machine.directory.write_file("home/csh/.cshrc", "echo hello; umask 077; set echo; no-such-command\n");
    machine
        .directory
        .write_file("home/fish/.config/fish/config.fish", "echo hello; umask 077; no-such-command\n");
    for user in ["root", "ops", "csh", "fish"] {
        let stdout = run_script(
            &create_host(&machine.build_node_as(user)),
            "id -u; pwd; umask; env | grep -Ev '^(PWD|SHLVL|_)=' | sort",
        )
        .await;
        let path = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
        assert_eq!(stdout, format!("0\n/\n0022\nHOME=/root\nLC_ALL=C\n{path}\n"), "{user}");
    }
}

#[tokio::test]
async fn a_large_script_is_absent_from_arguments_and_logs_and_preserves_stdin() {
    let machine = Machine::start("LogLevel DEBUG");
    let script =
        format!("# marker {}\ncat; cat /proc/[0-9]*/cmdline 2>/dev/null || true", "'!\\\"$(".repeat(500_000));
    let input = Input::Stream(Box::new(Cursor::new("input\n")));
    let output = create_host(&machine.build_node_as("ops")).capture(&script, input).await.unwrap();
    assert!(output.stdout.starts_with("input\n") && output.stdout.contains("iflag=fullblock"), "{output:?}");
    for text in
        [output.stdout, machine.directory.read_file("sudo.log"), machine.directory.read_file("sshd.log")]
    {
        assert!(!text.is_empty() && !text.contains("marker"));
    }
}

#[tokio::test]
async fn large_input_and_output_stream_concurrently_across_rekeying() {
    let machine = Machine::start("RekeyLimit 8M");
    let data: Vec<u8> = (0..=250).collect::<Vec<u8>>().repeat(100_000);
    let (host, create_reader) = (machine.create_host(), || Box::new(Cursor::new(data.clone())));
    for input in [Input::Reader(create_reader()), Input::Stream(create_reader())] {
        let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
        assert_eq!(host.exec("tee /dev/stderr", input, &mut stdout, &mut stderr).await, Ok(0));
        assert_eq!([Digest::compute(stdout), Digest::compute(stderr)], [Digest::compute(&data); 2]);
    }
}

#[tokio::test]
async fn a_script_may_leave_its_input_unread() {
    let machine = Machine::start("");
    let host = machine.create_host();
    let infinite_input = Input::Stream(Box::new(tokio::io::repeat(0)));
    assert_eq!(host.capture("exit 7", infinite_input).await.unwrap().status, 7);
    assert_runs_as_root(&host).await;
}

#[tokio::test]
async fn captured_output_is_bounded() {
    let machine = Machine::start("");
    let host = machine.create_host();
    let error = host.capture("yes", Input::None).await.unwrap_err();
    assert!(error.reason.contains("16 MiB") && !error.is_transient, "{error:?}");
    let output = host.capture("seq 200000 >&2", Input::None).await.unwrap();
    assert!(output.stderr.len() == 64 << 10 && output.stderr.ends_with("\n200000\n"));
}

/// Starts a script that echoes stdin until EOF and then runs `trailing_script`. Returns once it is running.
async fn start_blocking_script(
    host: &Arc<dyn Host>,
    trailing_script: &str,
) -> (AbortOnDropHandle<()>, DuplexStream) {
    let (mut local_end, script_end) = duplex(64);
    let (input, mut stdout) = tokio::io::split(script_end);
    let (host, script) = (host.clone(), format!("cat; {trailing_script}"));
    let task = tokio::spawn(async move {
        host.exec(&script, Input::Stream(Box::new(input)), &mut stdout, &mut sink()).await.unwrap();
    });
    local_end.write_u8(1).await.unwrap();
    assert_eq!(local_end.read_u8().await.unwrap(), 1);
    (AbortOnDropHandle::new(task), local_end)
}

#[tokio::test(flavor = "multi_thread")]
async fn dropping_an_exec_closes_its_channel() {
    let machine = Machine::start("");
    let (host, marker_path) = (machine.create_host(), machine.directory.get_path("closed"));
    let (task, _input) = start_blocking_script(&host, &format!("touch {}", marker_path.display())).await;
    assert!(!marker_path.exists());
    drop(task);
    wait_until("the script reads EOF on stdin", || marker_path.exists());
    assert_runs_as_root(&host).await;
    assert_eq!(machine.count_logins(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn dropping_a_host_closes_its_connection() {
    let machine = Machine::start("LogLevel VERBOSE");
    assert_runs_as_root(&machine.create_host()).await;
    wait_until("sshd logs the closed connection", || {
        machine.directory.read_file("sshd.log").contains("Connection closed")
    });
}

#[tokio::test]
async fn execs_queue_under_any_session_limit() {
    for limit in [10, 2] {
        let machine = Machine::start(&format!("MaxSessions {limit}"));
        let host = &machine.create_host();
        let stdout =
            join_all((0..40).map(async |index| run_script(host, &format!("printf {index}")).await)).await;
        assert_eq!(stdout, (0..40).map(|index| index.to_string()).collect::<Vec<_>>());
    }
}

#[tokio::test]
async fn a_second_connection_is_opened_when_the_only_session_is_busy() {
    let machine = Machine::start("MaxSessions 1");
    let host = machine.create_host();
    let _blocking_script = start_blocking_script(&host, "").await;
    assert_runs_as_root(&host).await;
    assert_eq!(machine.count_logins(), 2);
}

#[tokio::test]
async fn disabled_sessions_and_forced_commands_are_reported() {
    assert_permanent_error(&Machine::start("MaxSessions 0").create_host(), "runs no commands").await;
    let machine = Machine::start("ForceCommand echo Please login as the user debian");
    assert_permanent_error(&machine.create_host(), "Please login as the user debian").await;
}
