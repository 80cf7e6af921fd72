//! Importing `pki.ca` from files as OpenSSL and editors write them.

use std::{fs, path::Path, process::Command};

use kprov::{
    keyring::{Keyring, NewCa, Signer},
    model::{Result, Secret},
    pki::{Ca, CaChain, CertSpec, KeyFile, RotationScope, Usage},
};
use tempfile::TempDir;

use crate::subprocess::run_command;

#[track_caller]
fn run_script(directory: &Path, script: &str) {
    run_command(Command::new("sh").args(["-ec", script]).current_dir(directory)).assert_success();
}

fn create_ca_files() -> TempDir {
    let directory = tempfile::tempdir().unwrap();
    run_script(directory.path(), include_str!("../support/own_ca.sh"));
    directory
}

/// Runs `script`, which may overwrite `in.crt` and `in.key`, and imports those.
fn import_ca(directory: &Path, script: &str) -> Result<Signer> {
    run_script(directory, &format!("cp ca.crt in.crt; cp ca.key in.key; {script}"));
    let key = Secret::new(fs::read_to_string(directory.join("in.key")).unwrap());
    Signer::import_ca(CaChain::parse(&fs::read(directory.join("in.crt")).unwrap())?, &key)
}

/// Asserts that OpenSSL accepts a serving certificate of `keyring` with the CAs of `trust_bundle`.
#[track_caller]
fn assert_verified(directory: &Path, keyring: &Keyring, trust_bundle: &Secret) {
    let mut spec =
        CertSpec::for_client(Ca::Cluster, "server", [].into(), jiff::SignedDuration::from_hours(1));
    spec.usages = [Usage::Server].into();
    fs::write(directory.join("server.crt"), keyring.issue_certificate(&spec).unwrap().certificate).unwrap();
    fs::write(directory.join("trusted.crt"), trust_bundle.expose()).unwrap();
    run_script(directory, "openssl verify -CAfile trusted.crt -untrusted server.crt server.crt");
}

#[test]
fn each_usual_form_of_a_ca_signs_certificates_that_openssl_accepts() {
    let directory = create_ca_files();
    for script in [
        "",
        "cat issuing.crt root.crt root.crt >in.crt; openssl pkey -in ca.key -out in.key",
        "for x in crt key; do { printf '\\357\\273\\277'; sed 's/$/\\r/' ca.$x; } >in.$x; done",
        "{ openssl x509 -text -in issuing.crt; cat root.crt ca.key; } | tee in.key >in.crt",
        "cp root.crt in.crt; cp root.key in.key",
        "openssl ecparam -genkey -name prime256v1 >in.key; openssl req -x509 -key in.key -subj /O=no-name >in.crt",
        "openssl ecparam -genkey -name secp521r1 >in.key; openssl req -x509 -key in.key -subj /CN=large >in.crt",
    ] {
        let signer =
            import_ca(directory.path(), script).map_err(|error| format!("{script}: {error}")).unwrap();
        let keyring = Keyring::generate(Some(signer)).unwrap();
        assert_verified(
            directory.path(),
            &keyring,
            &keyring.render_file(KeyFile::ServerTrustBundle).unwrap(),
        );
        let client_trust_bundle = keyring.render_file(KeyFile::TrustBundle(Ca::Cluster)).unwrap();
        assert_eq!(client_trust_bundle.expose().matches("BEGIN").count(), 1, "{script}");
    }
}

#[test]
fn an_unusable_ca_is_refused_with_its_cause() {
    let directory = create_ca_files();
    let reissue = "openssl req -x509 -key ca.key -subj /CN=other -out in.crt";
    for (script, expected_reason) in [
        ("cp root.key in.key", "`pki.ca.key` does not belong"),
        ("cp ca.crt in.key", "is not a PEM private key"),
        ("openssl pkey -in ca.key -aes256 -passout pass:secret -out in.key", "is encrypted"),
        ("openssl rsa -traditional -in ca.key -aes256 -passout pass:secret -out in.key", "is encrypted"),
        ("openssl genrsa -out in.key 1024", "unsupported type or size"),
        ("openssl genpkey -algorithm ed25519 -out in.key", "unsupported type or size"),
        (": >in.crt", "not a valid PEM certificate"),
        ("openssl x509 -in root.crt -outform der -out in.crt", "not a valid PEM certificate"),
        ("cp issuing.crt in.crt", "lacks the issuer `CN=root`"),
        ("openssl req -x509 -key ca.key -subj /CN=root | cat - issuing.crt >in.crt", "not one chain"),
        ("seq 11 | while read -r _; do cat root.crt; done >in.crt", "more than 10 certificates"),
        (&format!("{reissue} -addext basicConstraints=CA:FALSE"), "is not a CA"),
        (&format!("{reissue} -addext keyUsage=digitalSignature"), "is not a CA"),
        (
            "openssl x509 -in root.crt -signkey root.key -days -1 | cat - issuing.crt >in.crt",
            "`CN=root`, which expired",
        ),
    ] {
        let error =
            import_ca(directory.path(), script).err().unwrap_or_else(|| panic!("{script} is accepted"));
        assert!(error.reason.contains(expected_reason), "{script}: {error}");
    }
}

#[test]
fn a_client_with_only_the_old_ca_verifies_servers_after_the_switch() {
    let directory = create_ca_files();
    let own_ca = import_ca(directory.path(), "").unwrap();
    for (old_ca, new_ca) in [(Some(own_ca.clone()), NewCa::Generated), (None, NewCa::Imported(own_ca))] {
        let mut keyring = Keyring::generate(old_ca).unwrap();
        let old_bundle = keyring.render_file(KeyFile::ServerTrustBundle).unwrap();
        keyring.begin_rotation(RotationScope::Ca, new_ca).unwrap();
        keyring.advance_rotation().unwrap();
        assert_verified(directory.path(), &keyring, &old_bundle);
        assert_verified(
            directory.path(),
            &keyring,
            &keyring.render_file(KeyFile::ServerTrustBundle).unwrap(),
        );
    }
}
