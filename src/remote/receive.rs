//! Renders the commands that receive an artifact's files and verify them.

use std::time::Duration;

use super::{
    operation::{FileSource, UploadedFile},
    relay::CIPHER_COMMAND,
};
use crate::{resource::VERIFIED_MTIME, ssh::Script};

/// A relayed transfer is aborted once it has made no progress for one to two such intervals.
pub(super) const STALL_INTERVAL: Duration = Duration::from_secs(10);

/// Appends the commands that read `files` from `source` into `directory`.
pub(super) fn append_receive<'a>(
    script: &'a mut Script,
    directory: &str,
    files: &[UploadedFile],
    source: &FileSource,
    stall_interval: Duration,
) -> &'a mut Script {
    let command = match source {
        FileSource::Stdin => "receive_uploaded_files",
        FileSource::GzipStdin => "receive_compressed_files",
        FileSource::Relay { address, ticket } => {
            script
                .set_variable("RELAY_HOST", &address.ip().to_string())
                .set_variable("RELAY_PORT", &address.port().to_string())
                .set_variable("RELAY_TOKEN", ticket.token.expose())
                .set_variable("RELAY_KEY", ticket.key.expose())
                .set_variable("CIPHER_COMMAND", CIPHER_COMMAND)
                .set_variable("STALL_SECONDS", &stall_interval.as_secs_f64().to_string());
            "receive_relayed_files"
        }
    };
    let file_arguments =
        files.iter().flat_map(|file| [file.name.clone(), file.size.to_string(), file.digest.to_string()]);
    script
        .append_line(include_str!("receive.sh"))
        .append_command("create_temp_directory", [directory])
        .append_command(
            command,
            [directory.into(), VERIFIED_MTIME.to_string()].into_iter().chain(file_arguments),
        )
}

#[cfg(test)]
mod tests {
    use std::{
        io::Seek,
        net::{Ipv4Addr, SocketAddrV4, TcpListener},
        path::Path,
        process::Command,
    };

    use flate2::{Compression, read::GzEncoder};

    use super::*;
    use crate::{model::Digest, remote::RelayTicket};

    /// Runs `setup_code`, then receives the files `a` ("one") and `b` ("two") with the gzip stream of both on
    /// stdin, and returns stderr. The digest declared for `b` is that of `expected_content`.
    fn run_receive(
        directory: &Path,
        source: &FileSource,
        setup_code: &str,
        expected_content: &str,
    ) -> String {
        let mut compressed = tempfile::tempfile().unwrap();
        std::io::copy(&mut GzEncoder::new(&b"onetwo"[..], Compression::fast()), &mut compressed).unwrap();
        compressed.rewind().unwrap();
        let files = [("a", "one"), ("b", expected_content)].map(|(name, text)| UploadedFile {
            name: name.into(),
            size: 3,
            digest: Digest::compute(text),
        });
        let mut script = Script::default();
        script.append_line(include_str!("node.sh")).append_line(setup_code);
        append_receive(&mut script, directory.to_str().unwrap(), &files, source, Duration::from_millis(200));
        let output = Command::new("/bin/sh").args(["-c", script.text()]).stdin(compressed).output().unwrap();
        assert_eq!(output.status.success(), output.stderr.is_empty());
        String::from_utf8(output.stderr).unwrap()
    }

    #[test]
    fn compressed_upload_verifies_digests_and_reports_missing_gzip() {
        let directory = tempfile::tempdir().unwrap();
        let staging_directory = directory.path().join("staged");
        let get_stderr = |setup_code, expected_content| {
            run_receive(&staging_directory, &FileSource::GzipStdin, setup_code, expected_content)
        };
        assert!(get_stderr("command() { false; }", "two").contains("kprov code: missing_command\n"));
        assert!(get_stderr("", "six").contains("b arrived with the wrong digest"));
        assert!(!staging_directory.join("b").exists());
        assert_eq!(get_stderr("", "two"), "");
        assert_eq!(std::fs::read(staging_directory.join("b")).unwrap(), b"two");
    }

    #[test]
    fn a_stalled_or_closed_relay_is_unreachable_and_leaves_no_file() {
        let directory = tempfile::tempdir().unwrap();
        let staging_directory = directory.path().join("staged");
        // The kernel completes the handshakes, and nothing answers.
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = SocketAddrV4::new(Ipv4Addr::LOCALHOST, listener.local_addr().unwrap().port());
        let source = FileSource::Relay { address, ticket: RelayTicket::generate().unwrap() };
        let assert_unreachable = |expected_reason: &str| {
            let stderr = run_receive(&staging_directory, &source, "", "two");
            let first_code = stderr.lines().find(|line| line.starts_with("kprov code: "));
            assert!(stderr.contains(expected_reason), "{stderr}");
            assert_eq!(first_code, Some("kprov code: unreachable"));
            assert!(!staging_directory.exists());
        };
        assert_unreachable("stalled or was reset");
        // A relay that sends more than the file's size. Two connections of the first attempt are still queued.
        let sender = std::thread::spawn(move || {
            let mut stream = listener.incoming().nth(3).unwrap().unwrap();
            std::io::copy(&mut std::io::repeat(0), &mut stream).unwrap_err();
        });
        assert_unreachable("stalled or was reset");
        sender.join().unwrap();
        assert_unreachable("cannot connect to 127.0.0.1");
    }
}
