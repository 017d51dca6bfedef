//! The main `--help`, which lists the commands in groups.

use clap::Command;

const GROUPS: [(&str, &[&str]); 7] = [
    ("Every day", &["run", "ps", "show", "stop", "report"]),
    ("Getting started", &["demo", "setup", "scan", "doctor"]),
    ("Looking at runs", &["top", "logs", "steps", "diff", "attach", "wait", "health", "bundle"]),
    ("Answering", &["incidents", "approve", "reject", "reply", "ack", "send", "fail", "audit"]),
    ("Controlling runs", &["pause", "resume", "retry", "recover", "restore", "prune"]),
    (
        "Policy and the fleet",
        &["policy", "replay", "advice", "notify", "breakers", "slo", "loop", "serve", "token", "service"],
    ),
    ("Fitting in with other tools", &["shim", "watch", "sessions", "job", "note", "completions", "man"]),
];

pub fn grouped(command: Command) -> Command {
    let heading = command.get_styles().get_header();
    let line = |name: &&str| Some(format!("  {name:<13}{}\n", command.find_subcommand(name)?.get_about()?));
    let group = |(title, names): (&str, &[&str])| {
        format!("{heading}{title}:{heading:#}\n{}\n", names.iter().filter_map(line).collect::<String>())
    };
    let groups = GROUPS.map(group).concat();
    let template =
        format!("{{about}}\n\n{{usage-heading}} {{usage}}\n\n{groups}{heading}Options:{heading:#}\n{{options}}");
    command.help_template(template)
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn every_command_is_in_one_group() {
        let all = crate::cli::Cli::command();
        let mut visible: Vec<_> =
            all.get_subcommands().filter(|one| !one.is_hide_set()).map(clap::Command::get_name).collect();
        let mut grouped = super::GROUPS.map(|(_, names)| names).concat();
        visible.sort_unstable();
        grouped.sort_unstable();
        assert_eq!(visible, grouped);
    }
}
