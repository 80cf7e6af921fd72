//! The passwords, passphrases and decrypted keys that all connections of a run share.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
};

use russh::keys::PrivateKey;
use tokio::sync::{Mutex, OnceCell};

use super::prompts::{Prompts, SecretPrompter};
use crate::{
    inventory::SecretRef,
    model::{Result, Secret},
};

/// The path of a key file, and the reference to its passphrase.
type KeyId = (PathBuf, Option<SecretRef>);
/// The result of decrypting one key file, set by the first connection that needs the key.
type CachedKey = OnceCell<Result<Arc<PrivateKey>>>;

pub(super) struct Credentials {
    pub prompts: Prompts,
    /// Key derivation is slow by design, so each key is decrypted once for all nodes.
    key_cache: Mutex<BTreeMap<KeyId, Arc<CachedKey>>>,
}

impl Credentials {
    pub fn new(secrets: BTreeMap<SecretRef, Secret>, prompter: Arc<dyn SecretPrompter>) -> Self {
        Self { prompts: Prompts::new(secrets, prompter), key_cache: Mutex::default() }
    }

    /// Returns the cache entry for the key in `file`, which is empty until the key is first decrypted.
    pub async fn get_cached_key(&self, file: &Path, passphrase: Option<&SecretRef>) -> Arc<CachedKey> {
        let id = (file.to_owned(), passphrase.cloned());
        self.key_cache.lock().await.entry(id).or_default().clone()
    }
}
