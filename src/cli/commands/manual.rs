//! `extip completions` and `extip man`, both made from the definition of the flags.

use std::process::ExitCode;

use clap::CommandFactory;
use clap_complete::Shell;
use clap_mangen::Man;

use super::output;
use crate::cli::Cli;

pub fn completions(shell: Shell) -> anyhow::Result<ExitCode> {
    // The generator panics if a write fails, so it does not get the pipe itself.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "extip", &mut script);
    output::print(&String::from_utf8(script)?)?;
    Ok(ExitCode::SUCCESS)
}

pub fn man_page() -> anyhow::Result<ExitCode> {
    output::print(&one_page()?)?;
    Ok(ExitCode::SUCCESS)
}

/// The commands are sections of the one page, so that there is one file to install.
fn one_page() -> anyhow::Result<String> {
    let (extip, mut page) = (Cli::command(), Vec::new());
    let man = Man::new(extip.clone());
    man.render_title(&mut page)?;
    man.render_name_section(&mut page)?;
    man.render_synopsis_section(&mut page)?;
    man.render_description_section(&mut page)?;
    man.render_options_section(&mut page)?;
    let mut page = String::from_utf8(page)?;
    add_commands(&extip, "extip", &mut page)?;
    Ok(page)
}

fn add_commands(parent: &clap::Command, parent_name: &str, page: &mut String) -> anyhow::Result<()> {
    for command in parent.get_subcommands() {
        let name = format!("{parent_name} {}", command.get_name());
        let (man, mut section) = (Man::new(command.clone().bin_name(&name).disable_help_flag(true)), Vec::new());
        man.render_synopsis_section(&mut section)?;
        man.render_description_section(&mut section)?;
        if command.get_arguments().next().is_some() {
            man.render_options_section(&mut section)?;
        }
        *page += &format!(".SH \"{}\"\n", name.to_uppercase());
        for line in String::from_utf8(section)?.lines() {
            *page += if line.starts_with(".SH") { ".PP" } else { line };
            page.push('\n');
        }
        add_commands(command, &name, page)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_page_has_every_command_and_flag() {
        let (page, extip) = (one_page().unwrap().replace("\\-", "-"), Cli::command());
        for command in extip.get_subcommands() {
            assert!(page.contains(&format!(".SH \"EXTIP {}\"", command.get_name().to_uppercase())), "{command}");
        }
        let flags = extip.get_subcommands().chain([&extip]).flat_map(clap::Command::get_arguments);
        for flag in flags.filter_map(clap::Arg::get_long) {
            assert!(page.contains(&format!("--{flag}")), "{flag}");
        }
    }
}
