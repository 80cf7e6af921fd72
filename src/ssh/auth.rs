//! Authenticates with the methods that both the server and the SSH configuration allow.

use std::sync::OnceLock;

use russh::{
    MethodKind, MethodSet,
    client::{AuthResult, Handle, KeyboardInteractiveAuthResponse as Interactive, Prompt},
    keys::{HashAlg, agent::AgentIdentity},
};

use super::{
    credentials::Credentials,
    deadline::Deadline,
    handler::{ClientError, ClientHandler},
    identity::{Identity, KeyProvider, get_certificate},
    settings::Settings,
};
use crate::model::{Error, ErrorKind, Secret};

/// Each supported method, in the default order, with the ssh_config keyword that disables it.
const AUTH_METHODS: [(MethodKind, &str); 3] = [
    (MethodKind::PublicKey, "pubkeyauthentication"),
    (MethodKind::KeyboardInteractive, "kbdinteractiveauthentication"),
    (MethodKind::Password, "passwordauthentication"),
];

pub(super) struct Authenticator<'a> {
    handle: &'a mut Handle<ClientHandler>,
    settings: &'a Settings,
    credentials: &'a Credentials,
    deadline: &'a Deadline,
    /// Set once the server rejects the password. Persists across attempts, because resending a wrong password
    /// would lock the account.
    password_rejected: &'a OnceLock<()>,
    keys: KeyProvider<'a>,
    allowed_methods: MethodSet,
    /// Descriptions of the credentials that were offered, for the error message.
    offered: Vec<String>,
    /// The error that prevented the use of a method that the server allows.
    blocking_error: Option<Error>,
}

#[derive(PartialEq)]
enum AuthStep {
    Success,
    /// Accepted, but the server requires another method too.
    PartialSuccess,
    Rejected,
}

impl<'a> Authenticator<'a> {
    pub fn new(
        handle: &'a mut Handle<ClientHandler>,
        settings: &'a Settings,
        credentials: &'a Credentials,
        deadline: &'a Deadline,
        password_rejected: &'a OnceLock<()>,
    ) -> Self {
        let (keys, allowed_methods) = (KeyProvider::new(settings, credentials, deadline), MethodSet::empty());
        Self {
            handle,
            settings,
            credentials,
            deadline,
            password_rejected,
            keys,
            allowed_methods,
            offered: Vec::new(),
            blocking_error: None,
        }
    }

    pub async fn authenticate(&mut self) -> Result<(), ClientError> {
        let response = self.handle.authenticate_none(&self.settings.user).await?;
        let mut step = self.record_response(response)?;
        let mut identities = None;
        let mut methods = self.list_enabled_methods();
        while step != AuthStep::Success {
            let Some(index) = methods.iter().position(|method| self.allowed_methods.contains(method)) else {
                return Err(self.rejection_error().into());
            };
            step = match methods[index] {
                MethodKind::PublicKey => self.try_public_keys(&mut identities).await?,
                MethodKind::Password => self.try_password().await?,
                _ => self.try_keyboard_interactive().await?,
            };
            // After a partial success, keep `publickey` in the list: a server may require two different keys.
            if step == AuthStep::Rejected || methods[index] != MethodKind::PublicKey {
                methods.remove(index);
            }
        }
        Ok(())
    }

    /// Builds the error for a failed authentication.
    pub fn rejection_error(&self) -> Error {
        let user_and_host = format!("{} on {}", self.settings.user, self.settings.label());
        if let Some(blocking_error) = &self.blocking_error {
            return Error {
                reason: format!("cannot log in as {user_and_host}: {}", blocking_error.reason),
                ..blocking_error.clone()
            };
        }
        let allowed_methods: Vec<&str> = self.allowed_methods.iter().map(Into::into).collect();
        let offered = if self.offered.is_empty() { "nothing".into() } else { self.offered.join(", ") };
        let mut detail =
            vec![format!("the server accepts {}; kprov offered {offered}", allowed_methods.join(", "))];
        detail.extend(self.keys.errors.iter().map(ToString::to_string));
        let fix = if self.settings.target.is_jump_host {
            "check the user in `ssh.jump`, and that `ssh` can log in to the jump host"
        } else {
            "set `ssh.user` and `ssh.key` to credentials that the machine accepts, or add your key with `ssh-copy-id`"
        };
        Error::new(format!("cannot log in as {user_and_host}"), fix)
            .with_kind(ErrorKind::LoginFailed)
            .with_detail(detail.join("\n"))
    }

    fn list_enabled_methods(&self) -> Vec<MethodKind> {
        let enabled = AUTH_METHODS.iter().filter(|(_, keyword)| !self.settings.is_disabled(keyword));
        let enabled: Vec<_> = enabled.map(|(method, _)| *method).collect();
        if self.settings.get("preferredauthentications").is_none() {
            return enabled;
        }
        let preferred =
            self.settings.get_list("preferredauthentications").filter_map(|name| name.parse().ok());
        preferred.filter(|method| enabled.contains(method)).collect()
    }

    /// Records the methods that the server still allows, and converts `response` to an [`AuthStep`].
    fn record_response(&mut self, response: AuthResult) -> Result<AuthStep, ClientError> {
        let AuthResult::Failure { remaining_methods, partial_success } = response else {
            return Ok(AuthStep::Success);
        };
        // russh reports a lost connection as a rejection with no remaining methods.
        if remaining_methods.is_empty() && self.handle.is_closed() {
            return Err(russh::Error::Disconnect.into());
        }
        self.allowed_methods = remaining_methods;
        Ok(if partial_success { AuthStep::PartialSuccess } else { AuthStep::Rejected })
    }

    async fn try_public_keys(
        &mut self,
        remaining: &mut Option<std::vec::IntoIter<Identity>>,
    ) -> Result<AuthStep, ClientError> {
        let remaining = match remaining {
            Some(remaining) => remaining,
            None => remaining
                .insert(self.keys.list_identities(self.handle.agent_session_binding()).await?.into_iter()),
        };
        for identity in remaining {
            let key = identity.public.public_key().into_owned();
            let hash = if key.algorithm().is_rsa() {
                self.handle.best_supported_rsa_hash().await?.flatten().or(Some(HashAlg::Sha512))
            } else {
                None
            };
            self.offered.push(identity.name.clone());
            let (user, mut signer) =
                (&self.settings.user, IdentitySigner { keys: &mut self.keys, identity: &identity });
            let response = match get_certificate(&identity.public).cloned() {
                Some(certificate) => {
                    self.handle.authenticate_certificate_with(user, certificate, hash, &mut signer).await
                }
                None => self.handle.authenticate_publickey_with(user, key, hash, &mut signer).await,
            };
            match response {
                Err(ClientError::Application(blocking_error)) => {
                    self.blocking_error = self.blocking_error.take().or(Some(blocking_error))
                }
                response => match self.record_response(response?)? {
                    AuthStep::Rejected => {}
                    accepted => return Ok(accepted),
                },
            }
        }
        Ok(AuthStep::Rejected)
    }

    async fn try_password(&mut self) -> Result<AuthStep, ClientError> {
        let Some(password) = self.get_password().await else { return Ok(AuthStep::Rejected) };
        let response = self.handle.authenticate_password(&self.settings.user, password.expose()).await?;
        self.record_password_response(response)
    }

    async fn try_keyboard_interactive(&mut self) -> Result<AuthStep, ClientError> {
        if self.password_rejected.get().is_some() {
            self.blocking_error = Some(password_rejected_error());
            return Ok(AuthStep::Rejected);
        }
        let mut reply =
            self.handle.authenticate_keyboard_interactive_start(&self.settings.user, None).await?;
        let (mut sent_password, mut sent_code) = (false, false);
        loop {
            let prompts = match reply {
                Interactive::Success => return Ok(AuthStep::Success),
                Interactive::InfoRequest { prompts, .. } => prompts,
                Interactive::Failure { remaining_methods, partial_success } => {
                    let answer = AuthResult::Failure { remaining_methods, partial_success };
                    return if sent_password && !sent_code {
                        self.record_password_response(answer)
                    } else {
                        self.record_response(answer)
                    };
                }
            };
            let mut answers = Vec::new();
            for prompt in prompts {
                let answer = if !sent_password && is_password_prompt(&prompt) {
                    sent_password = true;
                    self.get_password().await
                } else {
                    sent_code = true;
                    self.prompt_second_factor(&prompt).await
                };
                // The server is waiting for a response, so a missing answer ends authentication.
                answers.push(answer.ok_or_else(|| self.rejection_error())?.expose().to_owned());
            }
            reply = self.handle.authenticate_keyboard_interactive_respond(answers).await?;
        }
    }

    /// Returns the inventory's password, or prompts for one. Returns `None` once a password was rejected.
    async fn get_password(&mut self) -> Option<Secret> {
        if self.password_rejected.get().is_some() {
            self.blocking_error = Some(password_rejected_error());
            return None;
        }
        let Settings { target, user, .. } = self.settings;
        let mut password = self.credentials.prompts.get_secret(target.password.as_ref());
        if password.is_none() && self.settings.can_prompt() {
            let host_suffix =
                if target.is_jump_host { format!(" on {}", self.settings.label()) } else { String::new() };
            let question = format!("SSH password for {user}{host_suffix}");
            password = self.deadline.pause_during(self.credentials.prompts.prompt_once(&question)).await;
        }
        if password.is_some() {
            self.offered.push("a password".into());
        } else {
            self.keys.errors.push(Error::new(
                "there is no terminal to ask for a password, and `ssh.password` gives none for this host",
                "",
            ));
        }
        password
    }

    async fn prompt_second_factor(&mut self, prompt: &Prompt) -> Option<Secret> {
        let server_prompt: String = prompt.prompt.trim_end_matches([':', ' ']).replace(char::is_control, " ");
        let question = format!("({} on {}) {server_prompt}", self.settings.user, self.settings.label());
        let answer = if self.settings.can_prompt() {
            self.deadline.pause_during(self.credentials.prompts.prompt_user(&question)).await
        } else {
            None
        };
        match answer {
            Some(_) => self.offered.push(format!("an answer to {server_prompt:?}")),
            None => {
                let reason = format!("the server asks {server_prompt:?}, and there is no terminal");
                self.blocking_error =
                    Some(Error::new(reason, "run kprov in a terminal, or log in with a key"));
            }
        }
        answer
    }

    fn record_password_response(&mut self, response: AuthResult) -> Result<AuthStep, ClientError> {
        let step = self.record_response(response)?;
        if step == AuthStep::Rejected {
            self.password_rejected.get_or_init(|| ());
            self.blocking_error = Some(password_rejected_error());
        }
        Ok(step)
    }
}

fn password_rejected_error() -> Error {
    Error::new("the password was refused", "check the user and the password (`ssh.user`, `ssh.password`)")
        .with_kind(ErrorKind::LoginFailed)
}

/// Returns whether `prompt` asks for the password. Prompts are localised, so any hidden prompt counts unless
/// it mentions a second factor.
fn is_password_prompt(prompt: &Prompt) -> bool {
    let text = prompt.prompt.to_lowercase();
    // PAM may put the user and host in front, as in `(ops@gate) Password:`.
    let text = text.strip_prefix('(').and_then(|rest| rest.split_once(')')).map_or(&*text, |(_, rest)| rest);
    !prompt.echo && !["code", "token", "otp", "one-time", "yubikey"].iter().any(|word| text.contains(word))
}

struct IdentitySigner<'a, 'b> {
    keys: &'a mut KeyProvider<'b>,
    identity: &'a Identity,
}

impl russh::Signer for IdentitySigner<'_, '_> {
    type Error = ClientError;

    async fn auth_sign(
        &mut self,
        _: &AgentIdentity,
        hash: Option<HashAlg>,
        request: Vec<u8>,
    ) -> Result<Vec<u8>, ClientError> {
        Ok(self.keys.sign(self.identity, hash, request).await?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn second_factor_prompts_are_not_password_prompts() {
        for (prompt, expected) in [
            ("Passwort: ", true),
            ("(ops@code.example.com) Password: ", true),
            ("(ops@gate) Verification code: ", false),
            ("One-time password (OATH) for `ops': ", false),
        ] {
            assert_eq!(
                is_password_prompt(&Prompt { prompt: prompt.into(), echo: false }),
                expected,
                "{prompt}"
            );
        }
    }
}
