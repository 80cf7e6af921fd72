//! Reduces a component's configuration file to the keys that the inventory must repeat.

use serde_json::{Map, Value, json};

use super::{
    component::{KUBE_PROXY, KUBELET},
    flag_rules::{Decision, apply_rule, find_config_rule},
};
use crate::model::escape_pointer_segment;

/// The keys for which an empty value differs from an absent one.
const MEANINGFUL_EMPTY_KEYS: [&str; 4] =
    ["/evictionHard", "/resolvConf", "/conntrack/tcpCloseWaitTimeout", "/conntrack/tcpEstablishedTimeout"];
/// kubeadm writes these keys, or those under them, as zero or false to mean the default.
const ZERO_DEFAULT_PREFIXES: [&str; 12] = [
    "/bindAddressHardFail",
    "/clientConnection/",
    "/conntrack/tcpBeLiberal",
    "/enableProfiling",
    "/iptables/masqueradeAll",
    "/ipvs/strictARP",
    "/logging/flushFrequency",
    "/logging/options/",
    "/logging/verbosity",
    "/nftables/masqueradeAll",
    "/winkernel/",
    "/detectLocal/",
];

/// Returns the keys of `config` to copy. Appends each key that blocks the adoption, with the reason, to `blockers`.
pub(super) fn reduce_config(
    component: &str,
    config: &Value,
    blockers: &mut Vec<(String, String)>,
) -> Map<String, Value> {
    let mut reduced = reduce_table(component, "", config, blockers);
    // These are upstream's defaults, where kprov has others.
    let implicit_values = match component {
        KUBELET => json!({ "podPidsLimit": -1, "cgroupDriver": "cgroupfs" }),
        KUBE_PROXY => json!({ "mode": "iptables", "clusterCIDR": "" }),
        _ => json!({}),
    };
    let is_unset = |key: &str| config[key].is_null() || config[key] == "";
    reduced.extend(
        implicit_values
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(key, _)| is_unset(key))
            .map(|(key, value)| (key.clone(), value.clone())),
    );
    reduced
}

fn reduce_table(
    component: &str,
    parent: &str,
    table: &Value,
    blockers: &mut Vec<(String, String)>,
) -> Map<String, Value> {
    let mut reduced = Map::new();
    for (key, value) in table.as_object().into_iter().flatten() {
        let pointer = format!("{parent}/{}", escape_pointer_segment(key));
        let value = if value.is_object() {
            reduce_table(component, &pointer, value, blockers).into()
        } else {
            remove_nulls(value)
        };
        if is_unset(&pointer, &value) {
            continue;
        }
        let text = value.as_str().map_or_else(|| value.to_string(), Into::into);
        match apply_rule(find_config_rule(component, &pointer), &text, "") {
            Decision::Omit => {}
            Decision::Copy => _ = reduced.insert(key.clone(), value),
            Decision::Block(reason) => blockers.push((format!("the key {pointer} of {component}"), reason)),
        }
    }
    reduced
}

fn is_unset(pointer: &str, value: &Value) -> bool {
    let is_empty = [json!(""), json!("0s"), json!({}), json!([])].contains(value);
    let is_zero = [json!(0), json!("0"), json!(false)].contains(value);
    value.is_null()
        || is_empty && !MEANINGFUL_EMPTY_KEYS.contains(&pointer)
        || is_zero && ZERO_DEFAULT_PREFIXES.iter().any(|prefix| pointer.starts_with(prefix))
}

/// TOML has no null.
fn remove_nulls(value: &Value) -> Value {
    let mut value = value.clone();
    crate::k8s::view::remove_nulls(&mut value);
    value
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_settings_that_differ_from_a_default_are_copied() {
        let config = json!({
            "kind": "KubeProxyConfiguration", "mode": "", "clusterCIDR": "10.0.0.0/16", "hostnameOverride": "m1",
            "conntrack": { "maxPerCore": 0, "min": null, "tcpCloseWaitTimeout": "0s", "udpTimeout": "0s" },
            "ipvs": { "strictARP": true, "scheduler": "" }, "clientConnection": { "qps": 0, "kubeconfig": "/a" },
        });
        let expected = json!({
            "mode": "iptables", "clusterCIDR": "10.0.0.0/16", "ipvs": { "strictARP": true },
            "conntrack": { "maxPerCore": 0, "tcpCloseWaitTimeout": "0s" },
        });
        assert_eq!(Value::from(reduce_config(KUBE_PROXY, &config, &mut Vec::new())), expected);
    }

    #[test]
    fn a_value_that_kprov_cannot_run_with_is_a_blocker() {
        let mut blockers = Vec::new();
        reduce_config(
            KUBELET,
            &json!({ "containerRuntimeEndpoint": "unix:///run/crio/crio.sock" }),
            &mut blockers,
        );
        assert_eq!(blockers[0].0, "the key /containerRuntimeEndpoint of kubelet");
    }
}
