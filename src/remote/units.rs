//! Parses `systemctl show`.

use std::time::Duration;

use crate::state::{ActiveState, UnitState};

pub(super) const SHOW_COMMAND: &str = "systemctl show -p Id,LoadState,ActiveState,SubState,UnitFileState,NRestarts,InactiveExitTimestampMonotonic";

pub(super) fn get_property<'a>(lines: &[&'a str], key: &str) -> &'a str {
    lines.iter().find_map(|line| line.strip_prefix(key)?.strip_prefix('=')).unwrap_or_default()
}

/// Parses one unit's properties. `system_uptime` is the text of `/proc/uptime`. Returns `None` if `lines` has
/// no `ActiveState`.
pub(super) fn parse_unit_state(lines: &[&str], system_uptime: &str) -> Option<UnitState> {
    let active_state = match (get_property(lines, "ActiveState"), get_property(lines, "SubState")) {
        ("", _) => return None,
        ("inactive", _) => ActiveState::Inactive,
        ("failed", _) => ActiveState::Failed,
        (_, "auto-restart" | "auto-restart-queued") => ActiveState::AutoRestarting,
        _ => ActiveState::Running,
    };
    let now = system_uptime
        .split(' ')
        .next()
        .and_then(|seconds| Duration::try_from_secs_f64(seconds.parse().ok()?).ok());
    let start_time =
        get_property(lines, "InactiveExitTimestampMonotonic").parse().ok().map(Duration::from_micros);
    Some(UnitState {
        active_state,
        enabled: matches!(get_property(lines, "UnitFileState"), "enabled" | "static" | "alias" | "indirect"),
        restart_count: get_property(lines, "NRestarts").parse().unwrap_or_default(),
        uptime: now.zip(start_time).map(|(now, start_time)| now.saturating_sub(start_time)),
    })
}
