//! Keeps the pages about the commands true.

use std::fs;

use clap::CommandFactory;

use crate::{cli::Cli, model::state::State};

pub fn page(name: &str) -> String {
    fs::read_to_string(format!("{}/docs/{name}", env!("CARGO_MANIFEST_DIR"))).expect(name)
}

#[test]
fn the_table_of_states_is_the_list_of_states() {
    let page = page("troubleshooting.md").replace('`', "");
    let table = page.lines().skip_while(|line| *line != "| State | Meaning | Fix |").skip(2);
    let row = |state: &State| {
        let fix = state.fix().map(|fix| format!(" {fix}")).unwrap_or_default();
        format!("| {state} | {} |{fix} |", state.meaning())
    };
    assert_eq!(
        Vec::from_iter(table.take_while(|line| line.starts_with('|'))),
        Vec::from_iter(State::ALL.iter().map(row))
    );
}

#[test]
fn every_command_is_named_and_those_described_have_all_their_flags() {
    let page = page("commands.md");
    for command in Cli::command().get_subcommands() {
        let name = command.get_name();
        assert!(page.contains(&format!("`{name}`")) || page.contains(&format!("`extip {name}")), "{name}");
        if page.lines().any(|line| line.starts_with("## ") && line.split(' ').any(|word| word == name)) {
            for flag in command.get_arguments().filter_map(clap::Arg::get_long) {
                assert!(page.contains(&format!("`--{flag}`")), "{name} --{flag}");
            }
        }
    }
}
