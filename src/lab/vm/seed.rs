//! Writes cloud-init's NoCloud seed files. cloud-init reads YAML, of which JSON is a subset.

use std::path::Path;

use serde_json::{Value, json};

use crate::{
    lab::{Lab, keys::KeyPair, network},
    model::{Digest, NodeName, Result},
};

pub(super) fn write_machine_seed(lab: &Lab, node: &NodeName, seed_directory: &Path) -> Result<()> {
    let (net, address) = (&lab.state.network, lab.get_machine(node)?.address);
    let host_key = KeyPair::ensure_host_key(&lab.directory, node)?;
    let user_data = json!({
        "hostname": node,
        "fqdn": node,
        "manage_etc_hosts": "localhost",
        "users": [],
        "disable_root": false,
        "ssh_authorized_keys": [KeyPair::ensure_client_key(&lab.directory)?.public],
        "ssh_keys": { "ed25519_private": host_key.private, "ed25519_public": host_key.public },
        // Skip the modules for locales, mirrors and so on: they are slow under emulation, and useless without
        // internet access.
        "cloud_config_modules": [],
    });
    let mut addresses = vec![net.with_prefix(address).to_string()];
    addresses.extend(lab.get_machine(node)?.address6.map(|address| format!("{address}/64")));
    let network_config = json!({
        "version": 2,
        "ethernets": { "eth0": {
            "match": { "macaddress": network::format_mac(network::derive_mac(address)) },
            "set-name": "eth0",
            "accept-ra": false,
            "addresses": addresses,
            "routes": [{ "to": "0.0.0.0/0", "via": net.gateway, "on-link": true }],
            "nameservers": { "addresses": [net.gateway] },
        } },
    });
    // cloud-init applies network configuration only to a new instance id, so derive the id from it.
    write_seed_files(
        seed_directory,
        &Digest::compute(network_config.to_string()).to_short_hex(),
        &user_data,
    )?;
    Ok(fs_err::write(seed_directory.join("network-config"), format!("{network_config:#}\n"))?)
}

/// Writes the seed for the boot that runs `script` to install packages in a stock image.
pub(super) fn write_preparation_seed(seed_directory: &Path, script: &str) -> Result<()> {
    let user_data = json!({
        "users": [],
        "ssh_genkeytypes": ["ed25519"],
        "runcmd": [["sh", "-c", script]],
        "power_state": { "mode": "poweroff" },
    });
    write_seed_files(seed_directory, "preparation", &user_data)
}

fn write_seed_files(seed_directory: &Path, instance_id: &str, user_data: &Value) -> Result<()> {
    fs_err::create_dir_all(seed_directory)?;
    fs_err::write(seed_directory.join("meta-data"), format!("instance-id: lab-{instance_id}\n"))?;
    Ok(fs_err::write(seed_directory.join("user-data"), format!("#cloud-config\n{user_data:#}\n"))?)
}
