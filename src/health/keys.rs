//! The rows of `kprov status` for an unfinished rotation and for CAs that expire soon.

use jiff::SignedDuration;

use super::row::{HealthRow, HealthState};
use crate::{model::RowKey, pki::RotationScope, state::Facts};

/// A CA is unhealthy this long before it expires, because a rotation needs a working cluster.
const MIN_CA_VALIDITY: SignedDuration = SignedDuration::from_hours(30 * 24);

pub(super) fn list_key_rows(facts: &Facts) -> Vec<HealthRow> {
    let expiring_cas =
        facts.keys.ca_expiry_times.iter().filter(|(_, time)| **time < facts.now + MIN_CA_VALIDITY);
    let expiry_rows = expiring_cas.map(|(ca, time)| {
        let scope = RotationScope::from(*ca);
        let problem =
            format!("it is valid only until {}; run `kprov rotate INVENTORY {scope}`", time.strftime("%F"));
        HealthRow::new(RowKey::for_cluster(&scope.to_string()), vec![problem])
    });
    let rotation_row = facts.keys.get_unfinished_rotation().map(|rotation| {
        let mut row = HealthRow::new(RowKey::for_cluster("rotation"), Vec::new());
        let note =
            format!("in the {} phase; `{}` continues it", rotation.phase, rotation.format_resume_command());
        row.add_note(HealthState::Maintenance, note);
        row
    });
    expiry_rows.chain(rotation_row).collect()
}
