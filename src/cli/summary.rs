//! The last line of a run's results, such as "removed add-on shop from prod in 2.1 s (run …)".

use super::style::{format_count, get_status_style};
use crate::{
    model::{ClusterName, NodeName},
    report::{EXEC_COMMAND, Outcome, Report, Status},
};

/// The forms of a verb that the summary line needs.
struct VerbForms {
    infinitive: &'static str,
    past: &'static str,
    progressive: &'static str,
}

/// Formats what the run did, its duration and its id. Uses only the report, so that `kprov result` prints
/// the same line as the original command.
pub fn format_summary(report: &Report) -> String {
    let (VerbForms { infinitive, past, progressive }, object) = describe_command(report);
    let (outcome, preposition) = match report.status {
        Status::Successful => (past.to_owned(), "in"),
        Status::Failed => (format!("failed to {infinitive}"), "after"),
        Status::Aborted => (format!("aborted while {progressive}"), "after"),
        Status::Pending | Status::Running => (format!("still {progressive}"), "after"),
    };
    let style = get_status_style(report.status);
    format!("{style}{outcome}{style:#} {object} {preposition} {:.1} s (run {})", report.seconds(), report.run)
}

/// Returns the verb for the run's command, and the verb's object.
fn describe_command(report: &Report) -> (VerbForms, String) {
    let cluster = report.cluster.as_ref().map_or("the cluster", ClusterName::as_str);
    let ([infinitive, past, progressive], object) = match report.command.as_str() {
        "deploy" => (["deploy", "deployed", "deploying"], cluster.into()),
        "verify" => (["verify", "verified", "verifying"], cluster.into()),
        "reset" => (["reset", "reset", "resetting"], cluster.into()),
        "restore" => (["restore", "restored", "restoring"], cluster.into()),
        "certs" => (["renew", "renewed", "renewing"], format!("the certificates of {cluster}")),
        // A reboot skips some of its rows' nodes, such as those in maintenance, so no names are listed.
        "reboot" => (["reboot", "rebooted", "rebooting"], format!("nodes of {cluster}")),
        "defrag" => (["defragment", "defragmented", "defragmenting"], format!("etcd in {cluster}")),
        "disarm" => (["clear", "cleared", "clearing"], format!("the etcd alarms of {cluster}")),
        "adopt" => (["adopt", "adopted", "adopting"], cluster.into()),
        "adopt --undo" => (["return", "returned", "returning"], format!("{cluster} to kubeadm")),
        "rotate" => (["rotate", "rotated", "rotating"], format!("keys of {cluster}")),
        "rotate --pause" => (["switch", "switched", "switching"], format!("{cluster} to new keys")),
        "rotate --abort" => (["abort", "aborted", "aborting"], format!("the key rotation of {cluster}")),
        "revoke" => (["revoke", "revoked", "revoking"], format!("credentials of {cluster}")),
        "remove-member" => (["remove", "removed", "removing"], format!("an etcd member from {cluster}")),
        EXEC_COMMAND => {
            (["run", "ran", "running"], format!("the command on {} of {cluster}", count_exec_nodes(report)))
        }
        "remove" => {
            (["remove", "removed", "removing"], format!("{} from {cluster}", describe_removal(report)))
        }
        // A newer kprov may have written the journal.
        command => (["run", "ran", "running"], format!("`{command}` on {cluster}")),
    };
    (VerbForms { infinitive, past, progressive }, object)
}

/// Formats the number of nodes that an `exec` run has a task for, preceded by how many failed if the run did.
fn count_exec_nodes(report: &Report) -> String {
    let total = format_count(report.tasks.len(), "node");
    let failed_tasks =
        report.tasks.iter().filter(|task| matches!(task.outcome, Some(Outcome::Failed { .. })));
    if report.status == Status::Failed { format!("{} of {total}", failed_tasks.count()) } else { total }
}

/// Names the target of `kprov remove`. An add-on removal has a single cluster-wide row with the add-on's
/// name. A node removal has a `NODE/retire` task for each node, once it is planned.
fn describe_removal(report: &Report) -> String {
    if let [row] = report.rows.as_slice()
        && row.key.node.is_none()
    {
        return format!("add-on {}", row.key.role);
    }
    let nodes: Vec<NodeName> =
        report.tasks.iter().filter_map(|task| task.info.id.strip_suffix("/retire")?.parse().ok()).collect();
    match nodes.as_slice() {
        [] => "nodes".into(),
        [node] => format!("node {node}"),
        _ => format!("nodes {}", NodeName::format_list(&nodes)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        model::RowKey,
        report::{Event, JournalEntry, TaskInfo},
    };

    fn create_report(command: &str, rows: Vec<RowKey>, task_ids: &[&str]) -> Report {
        let create_task = |id: &&str| TaskInfo {
            id: (*id).into(),
            title: String::new(),
            rows: vec![],
            dependencies: vec![],
        };
        let cluster = "prod".parse().unwrap();
        let events = [
            Event::Started { format: 1, run: "r".into(), cluster, command: command.into(), pid: 1, rows },
            Event::Planned { tasks: task_ids.iter().map(create_task).collect(), skipped: vec![] },
        ];
        let mut report = Report::default();
        events
            .into_iter()
            .for_each(|event| report.apply(&JournalEntry { seq: 1, timestamp: Default::default(), event }));
        report
    }

    #[test]
    fn summary_names_the_action_target_and_status() {
        let addon_removal = create_report("remove", vec![RowKey::for_cluster("shop")], &["shop"]);
        let node_removal = create_report("remove", vec![], &["w1/drain", "w1/retire", "w2/retire"]);
        let deploy = create_report("deploy", vec![], &[]);
        let unknown = create_report("migrate", vec![], &[]);
        for (report, status, expected) in [
            (&addon_removal, Status::Successful, "removed add-on shop from prod in"),
            (&node_removal, Status::Failed, "failed to remove nodes w1, w2 from prod after"),
            (&deploy, Status::Aborted, "aborted while deploying prod after"),
            (&deploy, Status::Running, "still deploying prod after"),
            (&unknown, Status::Successful, "ran `migrate` on prod in"),
        ] {
            let summary = format_summary(&Report { status, ..report.clone() });
            assert_eq!(console::strip_ansi_codes(&summary), format!("{expected} 0.0 s (run r)"));
        }
    }
}
