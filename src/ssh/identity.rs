//! Lists the keys and certificates to offer, from files and the SSH agent, and signs with them.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use russh::keys::{
    self, Certificate, HashAlg, PrivateKey, PublicKey,
    agent::{AgentIdentity, AgentSessionBinding, client::AgentClient},
    signature::Signer,
    ssh_encoding::Encode,
    ssh_key::private::KeypairData,
};
use tokio::net::UnixStream;

use super::{credentials::Credentials, deadline::Deadline, settings::Settings};
use crate::model::{Context, Error, Result, Secret};

const MAX_PASSPHRASE_ATTEMPTS: usize = 3;

/// A public key or certificate to offer to the server.
#[derive(Clone)]
pub(super) struct Identity {
    pub name: String,
    pub public: AgentIdentity,
    source: KeySource,
}

/// Where the private key is stored.
#[derive(Clone)]
enum KeySource {
    File(PathBuf),
    /// An entry in the SSH agent. The entry is a plain key when the identity is a certificate from a file.
    Agent(Box<AgentIdentity>),
}

/// Provides the keys for one authentication attempt.
pub(super) struct KeyProvider<'a> {
    settings: &'a Settings,
    credentials: &'a Credentials,
    deadline: &'a Deadline,
    agent: Option<AgentClient<UnixStream>>,
    /// The reasons that keys were skipped, which are reported if authentication fails.
    pub errors: Vec<Error>,
}

impl<'a> KeyProvider<'a> {
    pub fn new(settings: &'a Settings, credentials: &'a Credentials, deadline: &'a Deadline) -> Self {
        Self { settings, credentials, deadline, agent: None, errors: Vec::new() }
    }

    /// Returns the identities in the order to offer them. The inventory's key comes first, because a server
    /// allows only a few attempts. The rest follow OpenSSH's order: configured keys that the agent holds, the
    /// agent's other keys, and the remaining key files.
    pub async fn list_identities(&mut self, binding: Option<&AgentSessionBinding>) -> Result<Vec<Identity>> {
        let agent_keys = self.list_agent_identities(binding).await;
        let mut ranked = Vec::new();
        let mut add_identities =
            |rank: u8, name: String, source: KeySource, public_identities: Vec<AgentIdentity>| {
                for public in public_identities {
                    let suffix =
                        if get_certificate(&public).is_some() { " with its certificate" } else { "" };
                    ranked.push((
                        rank,
                        Identity { name: format!("{name}{suffix}"), public, source: source.clone() },
                    ));
                }
            };
        let inventory_key = self.settings.target.key.as_ref();
        for file in inventory_key.cloned().into_iter().chain(self.settings.get_paths("identityfile")) {
            let is_inventory_key = Some(&file) == inventory_key;
            if !is_inventory_key && !file.exists() && !append_suffix(&file, ".pub").exists() {
                continue;
            }
            let key = match self.read_public_key(&file).await {
                Ok(key) => key,
                Err(error) if is_inventory_key => return Err(error),
                Err(error) => {
                    self.errors.push(error);
                    continue;
                }
            };
            let agent_matches: Vec<_> =
                agent_keys.iter().filter(|entry| has_public_key(entry, &key)).cloned().collect();
            let (rank, source) = match agent_matches.first() {
                Some(entry) => (1, KeySource::Agent(entry.clone().into())),
                None => (3, KeySource::File(file.clone())),
            };
            let public_identities = self
                .find_certificates(&key, Some(&file))
                .into_iter()
                .chain(agent_matches)
                .chain([key.into()]);
            add_identities(
                if is_inventory_key { 0 } else { rank },
                file.display().to_string(),
                source,
                public_identities.collect(),
            );
        }
        if !self.settings.is_enabled("identitiesonly") {
            for entry in agent_keys {
                let mut public_identities = self.find_certificates(&entry.public_key(), None);
                public_identities.push(entry.clone());
                add_identities(
                    2,
                    format!("the agent's key {:?}", entry.comment()),
                    KeySource::Agent(entry.into()),
                    public_identities,
                );
            }
        }
        ranked.sort_by_key(|(rank, _)| *rank);
        let mut identities = Vec::<Identity>::new();
        for (_, identity) in ranked {
            if !identities.iter().any(|earlier| is_same_identity(&earlier.public, &identity.public)) {
                identities.push(identity);
            }
        }
        Ok(identities)
    }

    /// Returns `request` with its signature appended. Called only after the server has accepted the public
    /// key, so the user is never prompted for the passphrase of a key that the server rejects.
    pub async fn sign(
        &mut self,
        identity: &Identity,
        hash: Option<HashAlg>,
        mut request: Vec<u8>,
    ) -> Result<Vec<u8>> {
        let reason = format!("cannot sign with {}", identity.name);
        let key = match &identity.source {
            KeySource::File(file) => self.get_private_key(file).await?,
            KeySource::Agent(entry) => {
                let agent = self.agent.as_mut().ok_or_else(|| Error::internal(&reason))?;
                // The agent may wait for the user to touch a security key or to confirm.
                let signed = self.deadline.pause_during(agent.sign_request(entry, hash, request)).await;
                return signed.or_error(reason, "unlock the SSH agent, and approve its request");
            }
        };
        let signature = match key.key_data() {
            KeypairData::Rsa(pair) => (pair, hash).try_sign(&request),
            pair => pair.try_sign(&request),
        };
        let signature = signature.or_error(&reason, "load the key into the SSH agent with `ssh-add`")?;
        signature.encode_prefixed(&mut request).or_internal_error(reason)?;
        Ok(request)
    }

    /// Connects to the SSH agent and returns its identities. Records an error and returns none if that fails.
    async fn list_agent_identities(&mut self, binding: Option<&AgentSessionBinding>) -> Vec<AgentIdentity> {
        let Some(socket) = self.settings.agent_socket() else { return Vec::new() };
        let request = async {
            let mut agent = AgentClient::connect_uds(&socket).await?;
            if let Some(binding) = binding {
                // Destination-constrained keys need a session binding. Older agents reject the request, which
                // is harmless.
                agent.bind_session(binding, false).await.ok();
            }
            self.agent.insert(agent).request_identities().await
        };
        let reason = format!("cannot use the SSH agent at {}", socket.display());
        request
            .await
            .or_error(reason, "start the agent, or set `ssh.key` to a key that the machine accepts")
            .unwrap_or_else(|error| {
                self.errors.push(error);
                Vec::new()
            })
    }

    fn find_certificates(&self, key: &PublicKey, file: Option<&Path>) -> Vec<AgentIdentity> {
        let files = self
            .settings
            .get_paths("certificatefile")
            .chain(file.map(|file| append_suffix(file, "-cert.pub")));
        files
            .filter_map(|file| Certificate::read_file(&file).ok())
            .map(AgentIdentity::from)
            .filter(|public| has_public_key(public, key))
            .collect()
    }

    /// Reads the public key of `file`. OpenSSH's key format stores it unencrypted; a key in an older format
    /// is decrypted unless it has a `.pub` file.
    async fn read_public_key(&self, file: &Path) -> Result<PublicKey> {
        let text = fs_err::tokio::read_to_string(file).await.unwrap_or_default();
        let unencrypted_key = PrivateKey::from_openssh(&text)
            .map(|key| key.public_key().clone())
            .or_else(|_| PublicKey::from_openssh(text.trim()))
            .or_else(|_| PublicKey::read_openssh_file(append_suffix(file, ".pub")));
        match unencrypted_key {
            Ok(key) => Ok(key),
            Err(_) => Ok(self.get_private_key(file).await?.public_key().clone()),
        }
    }

    async fn get_private_key(&self, file: &Path) -> Result<Arc<PrivateKey>> {
        let cached = self.credentials.get_cached_key(file, self.settings.target.passphrase.as_ref()).await;
        self.deadline.pause_during(cached.get_or_init(|| self.read_private_key(file))).await.clone()
    }

    /// Reads a private key, and decrypts it with the inventory's passphrase or by prompting the user.
    async fn read_private_key(&self, file: &Path) -> Result<Arc<PrivateKey>> {
        let name = file.display();
        let text = fs_err::tokio::read_to_string(file).await;
        let text =
            Secret::new(text.or_error(format!("cannot read the SSH key {name}"), "correct `ssh.key`")?);
        match decode_private_key(&text, None).await {
            Ok(key) => return Ok(key),
            Err(keys::Error::KeyIsEncrypted) => {}
            Err(_) if text.expose().contains("ENCRYPTED") => {}
            Err(error) => {
                let fix = "set `ssh.key` to a private key's file, or load the key into the SSH agent";
                return Err(error).or_error(format!("{name} is not a private key that kprov can read"), fix);
            }
        }
        let fix = "give the key's passphrase as `ssh.passphrase`, or load the key with `ssh-add`";
        let wrong_passphrase_error = Error::new(format!("the passphrase for {name} is wrong"), fix);
        if let Some(passphrase) =
            self.credentials.prompts.get_secret(self.settings.target.passphrase.as_ref())
        {
            return decode_private_key(&text, Some(passphrase)).await.map_err(|_| wrong_passphrase_error);
        }
        let mut question = format!("Passphrase for {name}");
        for _ in 0..MAX_PASSPHRASE_ATTEMPTS {
            let entered = if self.settings.can_prompt() {
                self.credentials.prompts.prompt_user(&question).await
            } else {
                None
            };
            let entered = entered.ok_or_else(|| {
                Error::new(
                    format!("{name} is encrypted, and there is no terminal to ask for its passphrase"),
                    fix,
                )
            })?;
            if let Ok(key) = decode_private_key(&text, Some(entered)).await {
                return Ok(key);
            }
            question = format!("Incorrect passphrase. Passphrase for {name}");
        }
        Err(wrong_passphrase_error)
    }
}

async fn decode_private_key(
    text: &Secret,
    passphrase: Option<Secret>,
) -> Result<Arc<PrivateKey>, keys::Error> {
    let text = text.clone();
    let decode = move || keys::decode_secret_key(text.expose(), passphrase.as_ref().map(Secret::expose));
    tokio::task::spawn_blocking(decode).await.map_err(std::io::Error::from)?.map(Arc::new)
}

fn append_suffix(file: &Path, suffix: &str) -> PathBuf {
    let mut name = file.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

fn has_public_key(public: &AgentIdentity, key: &PublicKey) -> bool {
    public.public_key().key_data() == key.key_data()
}

pub(super) fn get_certificate(public: &AgentIdentity) -> Option<&Certificate> {
    match public {
        AgentIdentity::Certificate { certificate, .. } => Some(certificate),
        AgentIdentity::PublicKey { .. } => None,
    }
}

fn is_same_identity(a: &AgentIdentity, b: &AgentIdentity) -> bool {
    let signature = |public| get_certificate(public).map(Certificate::signature);
    has_public_key(a, &b.public_key()) && signature(a) == signature(b)
}
