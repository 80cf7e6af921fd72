//! The fields of a Secret that holds a long-lived service account token.

use base64::{
    Engine,
    prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD},
};
use serde::Deserialize;

use super::{metadata::ObjectMeta, object::ObjectId, view::ObjectView};

/// Omits `Debug` so that the token cannot be logged.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct TokenSecretView {
    pub metadata: ObjectMeta,
    data: Data,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Data {
    token: String,
}

impl ObjectView for TokenSecretView {
    const API_VERSION: &str = "v1";
    const KIND: &str = "Secret";
}

impl TokenSecretView {
    pub fn to_object_id(&self) -> ObjectId {
        ObjectId::new(Self::API_VERSION, Self::KIND, self.metadata.namespace.as_deref(), &self.metadata.name)
    }

    pub fn has_token(&self) -> bool {
        !self.data.token.is_empty()
    }

    /// Whether the token's header names the signing key `key_id`.
    pub fn is_signed_by(&self, key_id: &str) -> bool {
        let parse_header = || {
            let token = BASE64_STANDARD.decode(&self.data.token).ok()?;
            let header = BASE64_URL_SAFE_NO_PAD.decode(token.split(|byte| *byte == b'.').next()?).ok()?;
            serde_json::from_slice::<serde_json::Value>(&header).ok()
        };
        parse_header().is_some_and(|header| header["kid"] == key_id)
    }
}
