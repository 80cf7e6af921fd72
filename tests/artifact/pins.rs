//! Version and digest pinning by the lock file and the node records.

use std::os::unix::fs::MetadataExt;

use super::*;

#[tokio::test]
async fn a_lock_file_or_node_records_resolve_without_requests() {
    let (upstream, mut workspace) = start_small_upstream();
    let initial_store = workspace.resolve().await.unwrap();
    initial_store.write_lock_file().unwrap();
    let (lock_file_inode, request_count) =
        (workspace.lock_file_path().metadata().unwrap().ino(), upstream.web.get_request_offsets("").len());
    upstream.registry.push("pause", "1.9.3", vec![(Arch::Amd64, build_image("moved", Arch::Amd64))]);

    // Remove the versions from the inventory. The pins must override kprov's newer default versions.
    workspace.remove_settings("components.");
    let locked_store = workspace.resolve().await.unwrap();
    locked_store.write_lock_file().unwrap();
    assert_eq!(locked_store.release(), initial_store.release());
    assert_eq!(
        workspace.lock_file_path().metadata().unwrap().ino(),
        lock_file_inode,
        "the lock file must not be rewritten"
    );

    fs::remove_file(workspace.lock_file_path()).unwrap();
    workspace.installed = initial_store.release().iter().cloned().collect();
    assert_eq!(workspace.resolve().await.unwrap().release(), initial_store.release());
    assert_eq!(upstream.web.get_request_offsets("").len(), request_count);
}

#[tokio::test]
async fn a_file_replaced_after_pinning_is_rejected_until_its_sha256_is_set() {
    let (upstream, mut workspace) = start_small_upstream();
    let store = workspace.resolve().await.unwrap();
    store.write_lock_file().unwrap();
    upstream.publish(get_amd64_artifact(&store, "runc"), b"replaced");

    let error = fetch_files(&workspace.resolve().await.unwrap(), "runc").await.unwrap_err();
    let expected_digests = format!(
        "expected {}, got {}",
        get_amd64_artifact(&store, "runc").digest,
        Digest::compute("replaced")
    );
    assert_error_contains(&error, &expected_digests, "`artifacts.components.runc.sha256.amd64`");
    assert_eq!(workspace.list_cached_files(), [] as [PathBuf; 0]);

    workspace
        .add_artifacts_setting(&format!("components.runc.sha256.amd64 = '{}'", Digest::compute("replaced")));
    assert_eq!(
        read_verified(&fetch_files(&workspace.resolve().await.unwrap(), "runc").await.unwrap()[0]),
        b"replaced"
    );
}

#[tokio::test]
async fn an_unknown_patch_version_replaces_the_previous_pins() {
    let (upstream, mut workspace) = start_small_upstream();
    let old_store = workspace.resolve().await.unwrap();
    old_store.write_lock_file().unwrap();
    workspace.kubernetes = "1.34.99";
    for artifact in old_store.release().iter().filter(|artifact| artifact.name.starts_with("kube")) {
        upstream
            .publish(&Artifact { version: workspace.kubernetes.parse().ok(), ..artifact.clone() }, b"newer");
    }
    let new_store = workspace.resolve().await.unwrap();
    new_store.write_lock_file().unwrap();
    assert_eq!(read_verified(&fetch_files(&new_store, "kubelet").await.unwrap()[0]), b"newer");
    assert!(!fs::read_to_string(workspace.lock_file_path()).unwrap().contains(KUBERNETES_VERSION));
}

#[tokio::test]
async fn the_lock_file_contains_no_credentials() {
    let (upstream, mut workspace) = start_small_upstream();
    let path = "github.com/opencontainers/runc/releases/download/v{version}/runc.{arch}";
    let url_with_credentials = upstream.web.url().replace("//", "//ops:hunter2@");
    workspace.add_artifacts_setting(&format!(
        "components.runc.url = '{url_with_credentials}/{path}?token=hunter2'"
    ));
    workspace.resolve().await.unwrap().write_lock_file().unwrap();
    let text = fs::read_to_string(workspace.lock_file_path()).unwrap();
    assert!(text.contains(&format!("source = \"{}/{path}\"", upstream.web.url())), "{text}");
    assert!(!text.contains("hunter2") && !text.contains(upstream::PASSWORD), "{text}");
}

#[tokio::test]
async fn a_newer_or_corrupt_lock_file_is_rejected() {
    let (_upstream, workspace) = start_small_upstream();
    fs::write(workspace.lock_file_path(), "format = 2\nartifacts = 'another shape'\n").unwrap();
    assert_error_contains(
        &workspace.expect_resolve_error().await,
        "has format 2, and this kprov reads 1",
        "newer kprov",
    );
    fs::write(workspace.lock_file_path(), "<<<<<<< HEAD\n").unwrap();
    assert_error_contains(&workspace.expect_resolve_error().await, "inventory.lock is damaged", "restore it");
}
