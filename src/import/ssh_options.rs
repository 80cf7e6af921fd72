//! Converts OpenSSH's arguments and options into keys of an inventory's `ssh` table.

use std::collections::BTreeMap;

use toml::Value;

use super::values::{has_url_credentials, is_private_key};

/// The short options of `ssh` that take a value.
const VALUE_FLAGS: &str = "BbcDEeFIiJLlmOoPpQRSWw";

#[derive(Default)]
pub struct SshOptions {
    /// The values by key of the `ssh` table.
    pub settings: BTreeMap<&'static str, Value>,
    /// The names of the options that have no such key.
    pub omitted: Vec<String>,
    /// The words that are not options.
    operands: Vec<String>,
}

impl SshOptions {
    /// Parses arguments of `ssh`. Returns `None` if a quote is not closed or a value is missing.
    pub fn parse(arguments: &str) -> Option<Self> {
        let mut options = Self::default();
        let mut words = shlex::split(arguments)?.into_iter();
        while let Some(word) = words.next() {
            let Some(flags) = word.strip_prefix('-') else {
                options.operands.push(word);
                continue;
            };
            for (index, flag) in flags.char_indices() {
                if !VALUE_FLAGS.contains(flag) {
                    options.omitted.push(format!("-{flag}"));
                    continue;
                }
                let attached = &flags[index + 1..];
                let value = if attached.is_empty() { words.next()? } else { attached.into() };
                match value.trim().split_once(['=', ' ']) {
                    Some((name, value)) if flag == 'o' => {
                        options.add(name, value.trim_start_matches(['=', ' ']))
                    }
                    _ => options.add(&format!("-{flag}"), &value),
                }
                break;
            }
        }
        Some(options)
    }

    /// Adds the option `name`, which is a keyword or a short flag. As in OpenSSH, the first value has precedence.
    pub fn add(&mut self, name: &str, value: &str) {
        let text = || Some(Value::from(value));
        let (key, converted) = match (name, name.to_ascii_lowercase().as_str()) {
            ("-J", _) | (_, "proxyjump") if !value.split(',').any(has_url_credentials) => ("jump", text()),
            (_, "proxycommand") => ("jump", self.convert_proxy_command(value).map(Value::from)),
            ("-i", _) | (_, "identityfile") if !is_private_key(value) => ("key", text()),
            ("-l", _) | (_, "user") => ("user", text()),
            ("-p", _) | (_, "port") => ("port", value.parse::<u16>().ok().map(|port| i64::from(port).into())),
            ("-F", _) => ("config", text()),
            (_, "userknownhostsfile") if value != "/dev/null" => ("known_hosts", text()),
            _ => ("", None),
        };
        match converted {
            Some(converted) if !self.settings.contains_key(key) => drop(self.settings.insert(key, converted)),
            _ => self.omitted.push(name.into()),
        }
    }

    /// Returns the jump host of a `command` of the form `ssh -W %h:%p HOST`.
    fn convert_proxy_command(&mut self, command: &str) -> Option<String> {
        let arguments = command.strip_prefix("ssh ").filter(|arguments| {
            // The second condition bounds the recursion.
            arguments.contains("%h") && !arguments.to_ascii_lowercase().contains("proxycommand")
        })?;
        let mut proxy = Self::parse(arguments)?;
        let [destination] = &proxy.operands[..] else { return None };
        if has_url_credentials(destination) || !proxy.omitted.iter().any(|name| name == "-W") {
            return None;
        }
        let user = proxy.settings.remove("user").filter(|_| !destination.contains('@'));
        let port = proxy.settings.remove("port").and_then(|port| port.as_integer()?.try_into().ok());
        let (user, host) = match destination.rsplit_once('@') {
            Some((user, host)) => (Some(user), host),
            None => (user.as_ref().and_then(Value::as_str), destination.as_str()),
        };
        let names = proxy.omitted.iter().map(String::as_str).chain(proxy.settings.keys().copied());
        self.omitted.extend(
            names.filter(|name| !["-W", "-q"].contains(name)).map(|name| format!("ProxyCommand {name}")),
        );
        Some(format_jump_host(user, host, port))
    }

    pub fn has_operands(&self) -> bool {
        !self.operands.is_empty()
    }
}

/// Formats a jump host as for `ssh -J`.
pub fn format_jump_host(user: Option<&str>, host: &str, port: Option<u16>) -> String {
    let user = user.map(|user| format!("{user}@")).unwrap_or_default();
    let port = port.map(|port| format!(":{port}")).unwrap_or_default();
    if host.contains(':') { format!("{user}[{host}]{port}") } else { format!("{user}{host}{port}") }
}
