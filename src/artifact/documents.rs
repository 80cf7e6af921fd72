//! The downloaded manifests and charts of add-ons.

use std::{collections::BTreeMap, sync::Arc};

use crate::model::Digest;

/// The contents of each manifest or chart, by [`Remote::key`](crate::resource::addon::Remote::key).
pub type Documents = BTreeMap<String, Arc<[u8]>>;

/// The digest of each document, as lock files and bundles record it.
pub fn compute_digests(documents: &Documents) -> BTreeMap<String, Digest> {
    documents.iter().map(|(key, bytes)| (key.clone(), Digest::compute(bytes))).collect()
}
