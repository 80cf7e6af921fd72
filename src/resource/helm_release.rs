//! The Secrets in which Helm stores the revisions of a release.

use std::io::{Read, Write};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use crate::{
    k8s::{manifest, object::ObjectId, set},
    model::{Context, Error, Result},
};

/// The status, rendered objects and values of one revision.
#[derive(Clone, Debug)]
pub struct HelmRevision {
    pub status: String,
    pub objects: Vec<Value>,
    /// The values that were passed to Helm.
    pub values: Value,
}

/// One revision of a release, as Helm stores it in a Secret.
pub struct HelmRelease(Value);

impl HelmRelease {
    pub fn decode(secret: &Value) -> Result<Self> {
        let read = || {
            let compressed = BASE64_STANDARD
                .decode(BASE64_STANDARD.decode(secret["data"]["release"].as_str()?).ok()?)
                .ok()?;
            let mut json = Vec::new();
            flate2::read::GzDecoder::new(&compressed[..]).take(256 << 20).read_to_end(&mut json).ok()?;
            serde_json::from_slice(&json).ok()
        };
        read().map(Self).ok_or_else(|| {
            Error::new(
                format!("{} is not a Helm release", ObjectId::from_object(secret)),
                "inspect the release with `helm history`",
            )
        })
    }

    pub fn parse_revision(&self) -> Result<HelmRevision> {
        let to_text = |value: &'_ Value| value.as_str().unwrap_or_default().to_owned();
        let objects = manifest::parse_objects(
            "the release's manifest",
            to_text(&self.0["manifest"]).as_bytes(),
            &to_text(&self.0["namespace"]),
        )?;
        Ok(HelmRevision {
            status: to_text(&self.0["info"]["status"]),
            objects: objects.into_iter().map(|(object, _)| object).collect(),
            values: self.0["config"].clone(),
        })
    }

    /// Builds a patch for the Secret that removes `retained` from the release's manifest, so Helm never deletes them.
    /// Returns `None` if the manifest has none of them.
    pub fn create_orphan_patch(mut self, retained: &[ObjectId]) -> Result<Option<Value>> {
        let objects = self.parse_revision()?.objects;
        let mut remaining = set::index_by_key(&objects);
        let object_count = remaining.len();
        remaining.retain(|key, _| {
            !retained.iter().any(|retained| {
                retained.to_key() == *key || retained.to_key() == ObjectId { namespace: None, ..key.clone() }
            })
        });
        if remaining.len() == object_count {
            return Ok(None);
        }
        let documents = remaining.values().map(|object| {
            Ok(format!(
                "---\n{}",
                serde_saphyr::to_string(object).or_internal_error("cannot write an object")?
            ))
        });
        self.0["manifest"] = documents.collect::<Result<String>>()?.into();
        let mut compressed = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
        compressed.write_all(self.0.to_string().as_bytes())?;
        Ok(Some(
            json!({ "data": { "release": BASE64_STANDARD.encode(BASE64_STANDARD.encode(compressed.finish()?)) } }),
        ))
    }
}
