//! The live progress view of a run.

use super::{
    render::{get_node_column_width, get_node_label},
    style::{BOLD, DIM, get_status_style},
};
use crate::report::{Report, Row, Status};

/// Renders the view for a terminal of `height` rows and `width` columns, with status counts for each role. If
/// not all rows fit, failed and running rows take priority.
pub fn render_frame(report: &Report, height: usize, width: usize) -> String {
    let (finished_count, task_count) =
        (report.tasks.iter().filter(|task| task.ended.is_some()).count(), report.tasks.len());
    let cluster = report.cluster.as_ref().map(ToString::to_string).unwrap_or_default();
    let progress = if report.phase.is_empty() {
        format!("{finished_count} of {task_count} tasks")
    } else {
        report.phase.clone()
    };
    let mut lines = vec![format!("{BOLD}{} {cluster}{BOLD:#}: {progress}", report.command)];

    let groups: Vec<_> = report.rows.chunk_by(|a, b| get_group_heading(a) == get_group_heading(b)).collect();
    let available_lines = height.saturating_sub(groups.len() + 3);
    let max_rows_per_group = if report.rows.len() <= available_lines {
        available_lines
    } else {
        available_lines / groups.len().max(1)
    };
    let name_width = get_node_column_width(report);
    for rows in groups {
        let status_counts =
            [Status::Successful, Status::Running, Status::Pending, Status::Failed, Status::Aborted]
                .into_iter()
                .filter_map(|status| {
                    let (count, style) =
                        (rows.iter().filter(|row| row.status == status).count(), get_status_style(status));
                    (count > 0).then(|| format!("{style}{count} {status}{style:#}"))
                });
        lines.push(format!(
            "{BOLD}{}{BOLD:#}  {}",
            get_group_heading(&rows[0]),
            status_counts.collect::<Vec<_>>().join(", ")
        ));
        let mut visible_rows: Vec<_> = rows.iter().enumerate().collect();
        visible_rows.sort_by_key(|(_, row)| (row.status != Status::Failed, row.status != Status::Running));
        visible_rows.truncate(max_rows_per_group);
        visible_rows.sort_by_key(|(index, _)| *index);
        for (_, row) in visible_rows {
            let name = if row.key.node.is_some() { get_node_label(row) } else { &row.key.role };
            let (style, bar) = (get_status_style(row.status), render_progress_bar(row));
            let note = row
                .error
                .as_ref()
                .map(|error| error.reason.as_str())
                .or(report.get_progress(row))
                .unwrap_or_default();
            lines.push(format!(
                "  {name:name_width$}  {style}{bar} {:10}{style:#} {DIM}{note}{DIM:#}",
                row.status_label()
            ));
        }
    }
    let truncated_lines: Vec<_> =
        lines.iter().map(|line| console::truncate_str(line, width.saturating_sub(8), "…")).collect();
    truncated_lines.join("\n")
}

fn get_group_heading(row: &Row) -> &str {
    if row.key.node.is_some() { &row.key.role } else { "cluster" }
}

fn render_progress_bar(row: &Row) -> String {
    const BAR_WIDTH: usize = 12;
    let filled_width = if row.status == Status::Successful {
        BAR_WIDTH
    } else {
        BAR_WIDTH * row.ended_task_count / row.task_indices.len().max(1)
    };
    "━".repeat(filled_width) + &"╌".repeat(BAR_WIDTH.saturating_sub(filled_width))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        model::{Error, Role, RowKey},
        report::{Event, JournalEntry},
    };

    #[test]
    fn frame_of_300_nodes_fits_the_terminal_and_shows_the_failed_node() {
        let worker_name = |number| format!("w{number}").parse().unwrap();
        let rows = (1..=300)
            .map(|number| RowKey::for_node(Role::Worker, &worker_name(number)))
            .chain([RowKey::for_cluster("dns")])
            .collect();
        let events = [
            Event::Started {
                format: 1,
                run: "r".into(),
                cluster: "prod".parse().unwrap(),
                command: "deploy".into(),
                pid: 1,
                rows,
            },
            Event::NodeFailed { node: worker_name(271), error: Error::new("powered off", "power it on") },
        ];
        let mut report = Report::default();
        events
            .into_iter()
            .for_each(|event| report.apply(&JournalEntry { seq: 1, timestamp: Default::default(), event }));
        let frame = console::strip_ansi_codes(&render_frame(&report, 24, 80)).into_owned();
        assert!(frame.lines().count() < 24, "{frame}");
        assert!(frame.contains("worker  299 pending, 1 failed"), "{frame}");
        assert!(frame.lines().any(|line| line.contains("w271") && line.contains("powered off")), "{frame}");
    }
}
