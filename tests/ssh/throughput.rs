//! Benchmarks upload throughput against the OpenSSH client. The results are in docs/ssh.md.

use std::time::Instant;

use kprov::ssh::Input;

use crate::fixtures::*;

const MEGABYTES: u64 = 1000;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "benchmark"]
async fn benchmark_uploads_against_openssh() {
    let machine = Machine::start("");
    machine.directory.run_shell(&format!("truncate -s {MEGABYTES}MB upload; cat upload >/dev/null"));
    let expected = format!("{}\n", MEGABYTES * 1_000_000);
    let compute_speed = |start_time: Instant| MEGABYTES as f64 / start_time.elapsed().as_secs_f64();
    for _ in 0..3 {
        let start_time = Instant::now();
        let upload = std::fs::File::open(machine.directory.get_path("upload")).unwrap();
        let output = machine.create_host().capture("wc -c", Input::Reader(Box::new(upload))).await.unwrap();
        assert_eq!(output.stdout, expected);
        print!("kprov {:.0} MB/s", compute_speed(start_time));
        for cipher in ["aes128-gcm@openssh.com", "chacha20-poly1305@openssh.com"] {
            let start_time = Instant::now();
            let ssh_command =
                format!("ssh -F config -i id -c {cipher} -p {} root@127.0.0.1 wc -c <upload", machine.port);
            assert_eq!(machine.directory.run_shell(&ssh_command), expected);
            print!(", ssh with {cipher} {:.0} MB/s", compute_speed(start_time));
        }
        println!();
    }
    let host = machine.create_host();
    assert_runs_as_root(&host).await;
    let start_time = Instant::now();
    for _ in 0..100 {
        run_script(&host, ":").await;
    }
    println!("one exec {:.1?}", start_time.elapsed() / 100);
}
