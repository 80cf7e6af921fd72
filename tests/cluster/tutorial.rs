//! The tutorial's inventory and commands, run as they are written.

use crate::lab::{CURRENT_VERSION, Lab};

crate::scenario![each_command_succeeds_and_prints_what_the_tutorial_shows];

const TUTORIAL: &str = include_str!("../../docs/tutorial.md");

fn create_lab() -> Lab {
    Lab::new()
}

/// Keeps only letters, so that durations, ports and column widths do not matter.
fn keep_letters(text: &str) -> String {
    text.chars().filter(char::is_ascii_alphabetic).collect()
}

fn each_command_succeeds_and_prints_what_the_tutorial_shows(lab: &Lab) {
    let mut inventory =
        format!("artifacts.bundle = {:?}\n", crate::upstream::build_test_bundle(CURRENT_VERSION));
    let mut command_count = 0;
    for block in TUTORIAL.split("```").skip(1).step_by(2) {
        if let Some(tables) = block.strip_prefix("toml\n") {
            inventory += tables;
            lab.write_file("inventory.toml", &inventory);
        } else if let Some(transcript) = block.strip_prefix("console\n$ kprov ") {
            let (command_line, shown_output) = transcript.split_once('\n').unwrap();
            let output = lab.run_kprov(command_line).assert_success().combined_output();
            // `...` stands for omitted text, within a line or between lines.
            for fragment in shown_output.lines().flat_map(|line| line.split("...")) {
                assert!(
                    keep_letters(&output).contains(&keep_letters(fragment)),
                    "`kprov {command_line}` did not print {fragment:?}:\n{output}"
                );
            }
            command_count += 1;
        }
    }
    assert_eq!(command_count, TUTORIAL.matches("\n$ ").count());
}
