//! Merges the masters' copies of the revocation list.

use super::{facts::Facts, machine::Machine};
use crate::{
    model::{Digest, Error, ErrorKind, Result},
    pki::RevocationList,
    resource::record::{self, REVOCATIONS_PATH},
};

impl Machine {
    /// The machine's copy of the revocation list, or `None` if it is missing or damaged.
    pub fn read_revocations(&self) -> Result<Option<RevocationList>> {
        record::decode_if_intact(REVOCATIONS_PATH, self.file_contents.get(REVOCATIONS_PATH))
    }

    /// The part that last wrote the revocation list, and the digest that it wrote.
    pub fn find_revocations_part(&self) -> Option<(&str, Digest)> {
        self.parts.iter().find_map(|(name, part)| Some((name.as_str(), *part.files.get(REVOCATIONS_PATH)?)))
    }
}

impl Facts {
    /// Returns the union of [`Facts::added_revocations`] and the reachable masters' lists. Outside a restore,
    /// fails if every list is lost, because a deploy would then accept revoked certificates again.
    pub fn collect_revocations(&self) -> Result<RevocationList> {
        let (mut merged, mut has_intact_copy) = (self.added_revocations.clone(), false);
        for (_, machine) in self.reachable_machines() {
            if let Some(copy) = machine.read_revocations()? {
                merged.revocations.extend(copy.revocations);
                has_intact_copy = true;
            }
        }
        if has_intact_copy || self.restored_backup.is_some() {
            return Ok(merged);
        }
        let empty_digest = Digest::compute(record::encode(&RevocationList::default())?);
        for (name, machine) in self.reachable_machines() {
            if let Some((part, _)) =
                machine.find_revocations_part().filter(|(_, digest)| *digest != empty_digest)
            {
                let reason =
                    format!("{REVOCATIONS_PATH} is damaged or missing on {name}, and no master has a copy");
                let fix = format!(
                    "copy `revocations.json` there from a backup; or, to accept every revoked certificate again, delete {}",
                    record::get_part_path(part)
                );
                return Err(Error::new(reason, fix).with_kind(ErrorKind::DamagedRecord));
            }
        }
        Ok(merged)
    }
}
