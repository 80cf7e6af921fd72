//! Measures planning and reporting a deploy from fixture facts, and prints one JSON line for each node count.
//!
//! Each node count runs in a separate process, so that peak memory is measured separately.

#[path = "../tests/support/fixtures.rs"]
mod fixtures;

use std::{process::Command, time::Instant};

use kprov::{
    model::Digest,
    plan,
    report::Logs,
    report::{Event, JournalEntry, Outcome, Report, TaskInfo},
};

fn main() {
    match std::env::args().nth(1).and_then(|node_count| node_count.parse().ok()) {
        Some(node_count) => measure_planning(node_count),
        None => ["500", "5000"].iter().for_each(|node_count| {
            assert!(
                Command::new(std::env::current_exe().unwrap()).arg(node_count).status().unwrap().success()
            )
        }),
    }
}

fn measure_planning(node_count: usize) {
    let workers = format!(
        "[[nodes]]\nname = 'n1'\naddress = '198.18.0.1'\nroles = ['worker']\ncount = {}\n",
        node_count - 5
    );
    let inventory_text = fixtures::EXAMPLE_INVENTORY.replace("10.244.0.0/16", "10.128.0.0/9") + &workers;
    let mut lap_start = Instant::now();
    let mut read_lap_seconds = || std::mem::replace(&mut lap_start, Instant::now()).elapsed().as_secs_f64();
    let cluster = fixtures::parse_cluster(&inventory_text);
    let facts = fixtures::build_blank_facts(&cluster);
    read_lap_seconds();
    let plan = fixtures::plan_deploy(&cluster, &facts).unwrap();
    let planning_seconds = read_lap_seconds();
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let peak_memory_kib: u64 = status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next()?.parse().ok())
        .unwrap_or(0);

    let dag = plan.dag();
    let to_task_info = |task: &kprov::model::Task<_>| TaskInfo {
        id: task.id.clone(),
        title: task.title.clone(),
        rows: task.rows.clone(),
        dependencies: Vec::new(),
    };
    let started = Event::Started {
        format: 1,
        run: "bench".into(),
        cluster: cluster.name.clone(),
        command: "deploy".into(),
        pid: 1,
        rows: plan::list_deploy_rows(&cluster),
    };
    let task_events = (0..dag.node_count()).flat_map(|task| {
        [
            Event::TaskStarted { task },
            Event::TaskEnded { task, outcome: Outcome::Successful { changed: true } },
        ]
    });
    let mut report = Report::default();
    for (event, seq) in [
        started,
        Event::Planned { tasks: dag.node_weights().map(to_task_info).collect(), skipped: Vec::new() },
    ]
    .into_iter()
    .chain(task_events)
    .zip(1..)
    {
        report.apply(&JournalEntry { seq, timestamp: facts.now, event });
    }
    std::hint::black_box(Digest::compute(serde_json::to_vec(&report.to_document(Logs::Omit)).unwrap()));
    let reporting_seconds = read_lap_seconds();
    drop((plan, report));

    let facts = fixtures::build_deployed_facts(&cluster);
    read_lap_seconds();
    assert!(
        fixtures::plan_deploy(&cluster, &facts)
            .unwrap()
            .dag()
            .node_weights()
            .all(|task| task.action.describe_changes().is_empty())
    );
    let line = serde_json::json!({ "nodes": node_count, "seconds": planning_seconds, "mib": peak_memory_kib / 1024, "report_seconds": reporting_seconds, "unchanged_seconds": read_lap_seconds() });
    println!("{line}");
}
