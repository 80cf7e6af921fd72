//! A target's SSH settings. `ssh -G` resolves them, so `Match` and `Include` behave exactly as in OpenSSH.

use std::{collections::BTreeMap, env, io, path::PathBuf, process::Stdio, time::Duration};

use tokio::process::Command;

use super::target::Target;
use crate::model::{Error, Result, take_last_lines};

const DEFAULT_CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const DEFAULT_KEEPALIVE: Keepalive = Keepalive { interval: Duration::from_secs(5), max_missed: 5 };

pub(super) struct Settings {
    pub target: Target,
    pub host: String,
    pub port: u16,
    pub user: String,
    /// Option values by lowercase keyword, as `ssh -G` prints them.
    options: BTreeMap<String, Vec<String>>,
}

#[derive(Clone, Copy)]
pub(super) struct Keepalive {
    pub interval: Duration,
    /// How many keepalive messages may go unanswered.
    pub max_missed: u16,
}

impl Keepalive {
    /// How long a peer may be silent before it counts as dead.
    pub fn timeout(self) -> Duration {
        self.interval * (u32::from(self.max_missed) + 1)
    }
}

impl Settings {
    pub async fn resolve(target: &Target) -> Result<Self> {
        target.validate_names()?;
        let mut ssh = Command::new("ssh");
        ssh.args(["-G", "-T"]).stdin(Stdio::null()).kill_on_drop(true);
        if let Some(config) = &target.config {
            ssh.arg("-F").arg(config);
        }
        if let Some(user) = &target.user {
            ssh.arg("-l").arg(user);
        }
        if let Some(port) = target.port {
            ssh.arg("-p").arg(port.to_string());
        }
        if target.key.is_some() && !target.is_jump_host {
            // Omit the default keys, as `-i` would. `-i` itself would expand `%` in the key's path as a
            // token.
            ssh.arg("-oIdentityFile=none");
        }
        let output = ssh.arg("--").arg(&target.host).output().await.map_err(spawn_error)?;
        let settings = Self::parse(target, &String::from_utf8_lossy(&output.stdout));
        settings.filter(|_| output.status.success()).ok_or_else(|| {
            Error::new(
                format!("`ssh -G` cannot resolve the SSH configuration for {}", target.host),
                format!("correct the SSH configuration until `ssh -G {}` succeeds", target.host),
            )
            .with_detail(take_last_lines(&String::from_utf8_lossy(&output.stderr)))
        })
    }

    fn parse(target: &Target, output: &str) -> Option<Self> {
        let mut options = BTreeMap::<_, Vec<String>>::new();
        for (keyword, value) in output.lines().filter_map(|line| line.split_once(' ')) {
            options.entry(keyword.to_owned()).or_default().push(value.into());
        }
        let first_value = |keyword: &str| options.get(keyword)?.first().cloned();
        let (host, user, port) =
            (first_value("hostname")?, first_value("user")?, first_value("port")?.parse().ok()?);
        Some(Self { target: target.clone(), host, port, user, options })
    }

    fn get_all(&self, keyword: &str) -> impl Iterator<Item = &str> {
        self.options.get(keyword).into_iter().flatten().map(String::as_str).filter(|value| *value != "none")
    }

    pub fn get(&self, keyword: &str) -> Option<&str> {
        self.get_all(keyword).next()
    }

    pub fn is_enabled(&self, keyword: &str) -> bool {
        matches!(self.get(keyword), Some("yes" | "true"))
    }

    pub fn is_disabled(&self, keyword: &str) -> bool {
        matches!(self.get(keyword), Some("no" | "false"))
    }

    /// Returns the items of a comma-separated option.
    pub fn get_list(&self, keyword: &str) -> impl Iterator<Item = &str> {
        self.get_all(keyword).flat_map(|value| value.split(','))
    }

    pub fn get_paths(&self, keyword: &str) -> impl Iterator<Item = PathBuf> {
        self.get_all(keyword).map(|value| self.expand_path(value))
    }

    /// Returns the host and port, for messages.
    pub fn label(&self) -> String {
        let kind = if self.target.is_jump_host { "jump host " } else { "" };
        format!("{kind}{} port {}", self.host, self.port)
    }

    pub fn can_prompt(&self) -> bool {
        !self.is_enabled("batchmode")
    }

    /// Returns the comma-separated jump hosts, from the inventory or else from `ProxyJump`.
    pub fn jump_hosts(&self) -> Option<&str> {
        match self.target.jump.as_deref() {
            Some("none" | "") => None,
            Some(chain) => Some(chain),
            None => self.get("proxyjump"),
        }
    }

    pub fn proxy_command(&self) -> Option<String> {
        self.get("proxycommand")
            .filter(|_| self.target.jump.is_none())
            .map(|command| self.expand_tokens(command))
    }

    pub fn connect_timeout(&self) -> Duration {
        self.get_duration("connecttimeout").unwrap_or(DEFAULT_CONNECT_TIMEOUT)
    }

    /// Returns the configured keepalive only if it detects a dead peer sooner than the default. Most
    /// configured values exist just to keep an idle terminal open.
    pub fn keepalive(&self) -> Keepalive {
        let max_missed = self.get("serveralivecountmax").and_then(|count| count.parse().ok());
        self.get_duration("serveraliveinterval")
            .zip(max_missed)
            .map(|(interval, max_missed)| Keepalive { interval, max_missed })
            .filter(|configured| {
                configured.max_missed > 0 && configured.timeout() < DEFAULT_KEEPALIVE.timeout()
            })
            .unwrap_or(DEFAULT_KEEPALIVE)
    }

    pub fn agent_socket(&self) -> Option<PathBuf> {
        let socket = self.options.get("identityagent").and_then(|values| values.first());
        let variable = match socket.map(String::as_str) {
            Some("none") => return None,
            None | Some("SSH_AUTH_SOCK") => "SSH_AUTH_SOCK",
            Some(socket) => match socket.strip_prefix('$').filter(|name| !name.starts_with('{')) {
                Some(name) => name,
                None => return Some(self.expand_path(socket)),
            },
        };
        env::var_os(variable).filter(|socket| !socket.is_empty()).map(Into::into)
    }

    /// Returns the user's and the system's known_hosts files. New keys are appended to the first user file.
    pub fn known_hosts_files(&self) -> (Vec<PathBuf>, Vec<PathBuf>) {
        let files = |keyword| {
            self.get_all(keyword).flat_map(split_paths).map(|file| self.expand_path(file)).collect()
        };
        match &self.target.known_hosts {
            Some(file) => (vec![file.clone()], Vec::new()),
            None => (files("userknownhostsfile"), files("globalknownhostsfile")),
        }
    }

    fn get_duration(&self, keyword: &str) -> Option<Duration> {
        let seconds: u32 = self.get(keyword)?.parse().ok()?;
        (seconds > 0).then(|| Duration::from_secs(seconds.into()))
    }

    /// Expands `~`, `%` tokens and `${VARIABLE}`, which `ssh -G` leaves unexpanded in most paths.
    fn expand_path(&self, raw_path: &str) -> PathBuf {
        let raw_path = raw_path.strip_prefix("~/").map_or(raw_path.into(), |rest| format!("%d/{rest}"));
        let (mut path, mut rest) = (String::new(), raw_path.as_str());
        while let Some((before, after)) = rest.split_once("${")
            && let Some((name, after)) = after.split_once('}')
        {
            path += &self.expand_tokens(before);
            path += &env::var(name).unwrap_or_default();
            rest = after;
        }
        (path + &self.expand_tokens(rest)).into()
    }

    fn expand_tokens(&self, text: &str) -> String {
        let (mut expanded, mut chars) = (String::new(), text.chars());
        while let Some(c) = chars.next() {
            match chars.clone().next().filter(|_| c == '%').and_then(|letter| self.get_token_value(letter)) {
                Some(value) => {
                    expanded += &value;
                    chars.next();
                }
                None => expanded.push(c),
            }
        }
        expanded
    }

    fn get_token_value(&self, letter: char) -> Option<String> {
        let local_host = || rustix::system::uname().nodename().to_string_lossy().into_owned();
        Some(match letter {
            '%' => "%".into(),
            'd' => env::home_dir()?.to_string_lossy().into_owned(),
            'h' => self.host.clone(),
            'i' => rustix::process::getuid().as_raw().to_string(),
            'k' => self.get("hostkeyalias").unwrap_or(&self.target.host).into(),
            'L' => local_host().split('.').next()?.into(),
            'l' => local_host(),
            'n' => self.target.host.clone(),
            'p' => self.port.to_string(),
            'r' => self.user.clone(),
            'u' => env::var("USER").or_else(|_| env::var("LOGNAME")).ok()?,
            _ => return None,
        })
    }
}

/// Splits a list of paths at each space that precedes `/` or `~`. `ssh -G` joins paths with spaces and does
/// not quote them.
fn split_paths(joined: &str) -> impl Iterator<Item = &str> {
    let separators = joined
        .match_indices(' ')
        .map(|(index, _)| index)
        .filter(|index| joined[index + 1..].starts_with(['/', '~']));
    separators
        .chain([joined.len()])
        .scan(0, |start, end| Some(&joined[std::mem::replace(start, end + 1)..end]))
}

fn spawn_error(error: io::Error) -> Error {
    let reason = match error.kind() {
        io::ErrorKind::NotFound => "there is no `ssh` on this computer's PATH to read the SSH configuration",
        _ => "cannot run `ssh -G` to read the SSH configuration",
    };
    Error::new(reason, "install OpenSSH's client (the package openssh-client or openssh-clients)")
        .with_cause(&error)
}
