//! Downloading binaries: upstream release layouts, resumption, caching and errors.

use std::{env, process::Command, sync::Arc};

use kprov::artifact::{download, fetch_published_checksum};
use sha2::{Digest as _, Sha512};
use tokio::sync::Notify;

use super::{upstream::Fault, *};

const HALF_SIZE: u64 = BINARY_SIZE / 2;

async fn assert_kubelet_is_fetched(store: &ArtifactStore) {
    assert!(
        read_verified(&fetch_files(store, "kubelet").await.unwrap()[0])
            == build_fake_binary("kubelet", Arch::Amd64)
    );
}

/// Runs this module's test `test_name` through `command`, which must execute the current test binary.
fn assert_passes_in_subprocess(command: &mut Command, test_name: &str) {
    let output = command.args(["--exact", &format!("downloads::{test_name}")]).output().unwrap();
    let combined_output = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && combined_output.contains("1 passed"), "{combined_output}");
}

#[tokio::test]
async fn binaries_are_fetched_for_each_architecture() {
    let (_upstream, mut workspace) = start_small_upstream();
    workspace.arches.insert(Arch::Arm64);
    let store = workspace.resolve().await.unwrap();
    assert_eq!(list_files_recursively(workspace.dir.path()), [] as [PathBuf; 0], "resolving writes nothing");
    for component in COMPONENTS.iter().filter(|component| !component.binaries.is_empty()) {
        for arch in [Arch::Amd64, Arch::Arm64] {
            let artifact = store.release().get(component.name, arch).unwrap();
            let files = store.fetch(artifact, &|_, _| {}).await.unwrap();
            assert_eq!(files.iter().map(|file| &file.name).collect::<Vec<_>>(), component.binaries);
            assert!(
                files.iter().all(|file| read_verified(file) == build_fake_binary(&file.name, arch)),
                "{artifact} {arch}"
            );
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn concurrent_and_later_fetches_share_one_download() {
    let (upstream, workspace) = start_small_upstream();
    let stores =
        [workspace.resolve().await, workspace.resolve().await].map(|result| Arc::new(result.unwrap()));
    let spawn_fetch =
        |store: Arc<ArtifactStore>| tokio::spawn(async move { assert_kubelet_is_fetched(&store).await });
    futures::future::try_join_all(stores.iter().cycle().take(8).cloned().map(spawn_fetch)).await.unwrap();
    assert_kubelet_is_fetched(&stores[0]).await;
    assert_eq!(upstream.web.get_request_offsets("kubelet"), [0]);
}

#[tokio::test]
async fn an_interrupted_download_is_reported_and_resumed() {
    let (upstream, workspace) = start_small_upstream();
    let store = workspace.resolve().await.unwrap();
    upstream.web.inject_fault("kubelet", Fault::DisconnectAt(HALF_SIZE));
    let error = fetch_files(&store, "kubelet").await.unwrap_err();
    assert_error_contains(&error, &format!("kubelet was cut off after {HALF_SIZE} bytes"), "resume");
    assert!(error.is_transient);
    assert!(
        workspace.list_cached_files().iter().all(|path| path.starts_with(workspace.cache.join("partial")))
    );

    upstream.web.clear_fault();
    assert_kubelet_is_fetched(&store).await;
    assert_eq!(upstream.web.get_request_offsets("kubelet"), [0, HALF_SIZE, HALF_SIZE]);
    assert!(
        workspace.list_cached_files().iter().all(|path| path.starts_with(workspace.cache.join("artifacts")))
    );
}

#[tokio::test]
async fn a_download_completes_despite_repeated_disconnects() {
    let (upstream, workspace) = start_small_upstream();
    upstream.web.inject_fault("kubelet", Fault::DisconnectAfter(300_000));
    assert_kubelet_is_fetched(&workspace.resolve().await.unwrap()).await;
    assert_eq!(upstream.web.get_request_offsets("kubelet"), [0, 300_000, 600_000, 900_000]);
}

#[tokio::test]
async fn a_download_restarts_if_it_cannot_be_resumed() {
    let (upstream, workspace) = start_small_upstream();
    let store = workspace.resolve().await.unwrap();
    let corrupt_prefix = vec![b'x'; 100];
    let oversized = vec![b'x'; 2 * BINARY_SIZE as usize];
    for (partial_contents, fault) in
        [(Some(corrupt_prefix), None), (Some(oversized), None), (None, Some(Fault::IgnoreRange))]
    {
        upstream.web.inject_fault("kubelet", Fault::DisconnectAt(HALF_SIZE));
        fetch_files(&store, "kubelet").await.unwrap_err();
        if let Some(contents) = partial_contents {
            fs::write(&workspace.list_cached_files()[0], contents).unwrap();
        }
        upstream.web.clear_fault();
        if let Some(fault) = fault {
            upstream.web.inject_fault("kubelet", fault);
        }
        assert_kubelet_is_fetched(&store).await;
        fs::remove_dir_all(&workspace.cache).unwrap();
    }
}

#[tokio::test]
async fn a_cancelled_fetch_unlocks_the_entry_and_keeps_the_partial_file() {
    let (upstream, workspace) = start_small_upstream();
    let store = workspace.resolve().await.unwrap();
    let stall_offset = BINARY_SIZE - 1;
    upstream.web.inject_fault("kubelet", Fault::StallAt(stall_offset));
    let stalled = Notify::new();
    let progress = |downloaded, total| {
        assert_eq!(total, Some(BINARY_SIZE));
        if downloaded == stall_offset {
            stalled.notify_one();
        }
    };
    tokio::select! {
        result = store.fetch(get_amd64_artifact(&store, "kubelet"), &progress) => panic!("{result:?}"),
        () = stalled.notified() => {}
    }
    upstream.web.clear_fault();
    assert_kubelet_is_fetched(&store).await;
    std::assert_matches!(upstream.web.get_request_offsets("kubelet")[..], [0, resume_offset] if resume_offset > 0);
}

#[tokio::test]
async fn a_corrupt_or_failed_download_is_reported_and_not_cached() {
    let (upstream, mut workspace) = start_small_upstream();
    workspace.tables =
        workspace.tables.replace(&upstream.web.url(), &upstream.web.url().replace("//", "//ops:hunter2@"));
    let store = workspace.resolve().await.unwrap();
    for (fault, expected_reason, expected_fix, is_transient) in [
        (Fault::Corrupt, "kubelet does not match its checksum", "mirror", false),
        (Fault::Status(404), "kubelet answered 404 Not Found", "version exists", false),
        (Fault::Status(401), "kubelet answered 401 Unauthorized", "credentials in the mirror's URL", false),
        (Fault::Status(503), "kubelet answered 503", "try again", true),
    ] {
        upstream.web.inject_fault("kubelet", fault);
        let error = fetch_files(&store, "kubelet").await.unwrap_err();
        assert_error_contains(&error, expected_reason, expected_fix);
        assert_eq!((error.is_transient, workspace.list_cached_files()), (is_transient, vec![]));
        assert!(!["hunter2", "signed-token"].iter().any(|secret| format!("{error:?}").contains(secret)));
    }
}

#[tokio::test]
async fn resolving_fails_for_an_unpublished_version() {
    let (_upstream, mut workspace) = start_small_upstream();
    workspace.kubernetes = "1.34.99";
    assert_error_contains(
        &workspace.expect_resolve_error().await,
        "v1.34.99/bin/linux/amd64/kube-apiserver.sha256",
        "version exists",
    );
}

#[tokio::test]
async fn an_invalid_archive_is_rejected_and_not_cached() {
    let (upstream, workspace) = start_small_upstream();
    let etcd = get_amd64_artifact(&workspace.resolve().await.unwrap(), "etcd").clone();
    let build_archive = |paths: &[&str]| {
        upstream::build_tar_gz(
            paths.iter().map(|path| (path.to_string(), build_fake_binary(path, Arch::Amd64))),
        )
    };
    let valid_archive = build_archive(&["etcd", "etcdctl", "etcdutl"]);
    for (contents, expected_reason) in [
        (
            build_archive(&["etcd", "etcdctl", "etcdutl", "../../../../escaped"]),
            "is absolute or contains `..`",
        ),
        (build_archive(&["etcd", "etcdctl", "bin/../../etcdutl"]), "is absolute or contains `..`"),
        (build_archive(&["etcd", "old/etcd", "etcdctl", "etcdutl"]), "holds more than one etcd"),
        (build_archive(&["etcd"]), "lacks etcdctl, etcdutl"),
        (valid_archive[..valid_archive.len() / 2].to_vec(), "cannot be unpacked"),
        (b"<html>Please sign in</html>".to_vec(), "cannot be unpacked"),
    ] {
        upstream.publish(&etcd, &contents);
        let error = fetch_files(&workspace.resolve().await.unwrap(), "etcd").await.unwrap_err();
        assert_error_contains(&error, expected_reason, "artifacts.components");
        let remaining_files = list_files_recursively(workspace.dir.path());
        assert!(
            remaining_files.iter().all(|path| path.starts_with(workspace.cache.join("locks"))),
            "{remaining_files:?}"
        );
    }
}

#[tokio::test]
async fn a_full_disk_is_reported_and_nothing_is_cached() {
    const SMALL_DISK_ENV_VAR: &str = "KPROV_TEST_SMALL_DISK";
    let Some(disk) = env::var_os(SMALL_DISK_ENV_VAR) else {
        // Rerun in user and mount namespaces, so that mounting the tmpfs needs no root and the mount cannot leak.
        let disk = tempfile::tempdir().unwrap();
        let script = format!("mount -t tmpfs -o size=512k small \"${SMALL_DISK_ENV_VAR}\" && exec \"$@\"");
        let mut command = Command::new("unshare");
        command.args(["--map-root-user", "--mount", "sh", "-c", &script, "sh"]);
        command.arg(env::current_exe().unwrap()).env(SMALL_DISK_ENV_VAR, disk.path());
        return assert_passes_in_subprocess(&mut command, "a_full_disk_is_reported_and_nothing_is_cached");
    };
    let (_upstream, mut workspace) = start_small_upstream();
    workspace.cache = disk.into();
    let store = workspace.resolve().await.unwrap();
    // kubelet fills the disk during the download, and etcd during extraction.
    for name in ["kubelet", "etcd"] {
        let error = fetch_files(&store, name).await.unwrap_err();
        assert_error_contains(&error, &workspace.cache.display().to_string(), "free some space");
        assert_eq!((error.is_transient, workspace.list_cached_files()), (false, vec![]));
    }
}

#[tokio::test]
async fn a_corrupt_cache_entry_is_downloaded_again() {
    let (upstream, workspace) = start_small_upstream();
    let store = workspace.resolve().await.unwrap();
    let path = &fetch_files(&store, "kubelet").await.unwrap()[0].path;
    store.evict_if_corrupt(get_amd64_artifact(&store, "kubelet")).await.unwrap();
    assert!(path.exists(), "an intact entry may be in use");

    fs::write(path, "truncated").unwrap();
    assert_kubelet_is_fetched(&store).await;
    fs::write(path, build_fake_binary("another", Arch::Amd64)).unwrap();
    store.evict_if_corrupt(get_amd64_artifact(&store, "kubelet")).await.unwrap();
    assert_kubelet_is_fetched(&store).await;
    assert_eq!(upstream.web.get_request_offsets("kubelet"), [0, 0, 0]);
}

#[tokio::test]
async fn a_binary_is_downloaded_from_a_custom_url() {
    let (upstream, mut workspace) = start_small_upstream();
    let archive = upstream::build_tar_gz([("dist/runc".to_owned(), b"patched".to_vec())]);
    fs::write(upstream.web.root().join("runc-1.9.3-amd64.tgz"), &archive).unwrap();
    workspace.add_artifacts_setting(&format!(
        "components.runc.url = '{}/runc-{{version}}-{{arch}}.tgz'",
        upstream.web.url()
    ));
    assert_error_contains(&workspace.expect_resolve_error().await, "no checksum is published", "`sha256`");

    workspace
        .add_artifacts_setting(&format!("components.runc.sha256.amd64 = '{}'", Digest::compute(&archive)));
    assert_eq!(
        read_verified(&fetch_files(&workspace.resolve().await.unwrap(), "runc").await.unwrap()[0]),
        b"patched"
    );

    workspace.remove_settings("components.runc.sha256");
    let line = format!("{}  runc-1.9.3-amd64.tgz\n", Digest::compute(&archive));
    fs::write(upstream.web.root().join("SHA256SUMS"), line).unwrap();
    assert_eq!(
        get_amd64_artifact(&workspace.resolve().await.unwrap(), "runc").digest,
        Digest::compute(&archive)
    );
}

#[tokio::test]
async fn a_private_ca_is_trusted_only_when_configured() {
    let upstream = Upstream::start_with_tls(create_small_bundle().path());
    let mut workspace = Workspace::new(upstream.build_inventory_tables());
    let store = workspace.resolve().await.unwrap();
    store.write_lock_file().unwrap();
    assert_kubelet_is_fetched(&store).await;

    workspace.remove_settings("ca =");
    let error = fetch_files(&workspace.resolve().await.unwrap(), "runc").await.unwrap_err();
    assert_error_contains(&error, "invalid peer certificate", "`artifacts.ca`");
    assert!(!error.is_transient);
}

#[tokio::test]
async fn a_plain_download_is_checked_against_sha512sums() {
    let (upstream, workspace) = start_small_upstream();
    let (web, disk) = (&upstream.web, build_fake_binary("disk", Arch::Amd64));
    fs::write(web.root().join("disk.qcow2"), &disk).unwrap();
    fs::write(web.root().join("SHA512SUMS"), format!("{}  disk.qcow2\n", hex::encode(Sha512::digest(&disk))))
        .unwrap();
    let expected =
        fetch_published_checksum(&format!("{}/SHA512SUMS", web.url()), "disk.qcow2").await.unwrap();
    let url = format!("{}/disk.qcow2", web.url());

    web.inject_fault("disk.qcow2", Fault::Corrupt);
    let error = download(&url, &expected, &workspace.cache, &|_, _| {}).await.unwrap_err();
    assert_error_contains(&error, "does not match its checksum", "again");
    web.clear_fault();
    for _ in 0..2 {
        let path = download(&url, &expected, &workspace.cache, &|_, _| {}).await.unwrap();
        assert!(fs::read(path).unwrap() == disk);
    }
    assert_eq!(web.get_request_offsets("disk.qcow2"), [0, 0]);
}

#[tokio::test]
async fn proxy_variables_apply_to_binaries_and_images() {
    const TABLES_ENV_VAR: &str = "KPROV_TEST_TABLES";
    const LOCK_FILE_ENV_VAR: &str = "KPROV_TEST_LOCK";
    let (Ok(tables), Ok(lock_file)) = (env::var(TABLES_ENV_VAR), env::var(LOCK_FILE_ENV_VAR)) else {
        let upstream = Upstream::start_with_tls(create_small_bundle().path());
        let mut workspace = Workspace::new(upstream.build_inventory_tables());
        workspace.add_artifacts_setting(&format!(
            "components.pause.image = '{}/pause:1.9.3'",
            upstream.registry.host()
        ));
        workspace.resolve().await.unwrap().write_lock_file().unwrap();
        // The web server does not implement CONNECT, so as a proxy it rejects every tunnel.
        let dir = tempfile::tempdir().unwrap();
        let proxy = upstream::WebServer::start(dir.path(), None);
        let mut command = Command::new(env::current_exe().unwrap());
        command
            .env_clear()
            .env(TABLES_ENV_VAR, &workspace.tables)
            .env(LOCK_FILE_ENV_VAR, workspace.lock_file_path());
        command.env("HTTPS_PROXY", proxy.url().replace("//", "//ops:hunter2@"));
        return assert_passes_in_subprocess(&mut command, "proxy_variables_apply_to_binaries_and_images");
    };
    let workspace = Workspace::new(tables);
    fs::copy(lock_file, workspace.lock_file_path()).unwrap();
    let store = workspace.resolve().await.unwrap();
    for name in ["kubelet", "pause"] {
        let error = fetch_files(&store, name).await.unwrap_err();
        assert_error_contains(&error, "tunnel", "HTTPS_PROXY");
        assert!(!format!("{error:?}").contains("hunter2"));
    }
}
