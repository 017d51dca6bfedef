//! The commands that `risk.destructive_commands` stands for.

use super::command::Command;
use super::options::{Arguments, is_in};
use super::places::Places;
use loopwarden_model::Destruction;

/// Programs, the subcommand with which they publish, and their options that take a value.
const PUBLISHERS: [(&str, &str, &str); 14] = [
    ("npm pnpm yarn bun lerna", "publish", JS_OPTIONS),
    ("npm pnpm", "unpublish", JS_OPTIONS),
    ("yarn", "npm publish", JS_OPTIONS),
    ("cargo", "publish", "-C -Z -p --config --color"),
    ("uv poetry hatch flit pdm deno jsr vsce", "publish", "-C --directory --project"),
    ("twine", "upload", ""),
    ("gem nuget helm", "push", ""),
    ("docker podman", "push", DOCKER_OPTIONS),
    ("docker podman", "image push", DOCKER_OPTIONS),
    ("docker podman", "manifest push", DOCKER_OPTIONS),
    ("docker podman", "compose push", DOCKER_OPTIONS),
    ("dotnet", "nuget push", ""),
    ("gh", "release create", "-R --repo"),
    ("mix", "hex.publish", ""),
];
const JS_OPTIONS: &str =
    "-w -C -F --workspace --prefix --dir --cwd --filter --registry --tag --access --otp --loglevel";
const DOCKER_OPTIONS: &str = "-H -c -f -l --host --context --config --file --log-level";

pub fn kind_of(command: &Command, places: Option<&Places>) -> Option<Destruction> {
    if let Some(arguments) = command.git_arguments() {
        let (subcommand, rest) = arguments.split_first()?;
        return git(&subcommand.value, &Arguments::of(rest, "-o -e --push-option --exclude --repo --receive-pack"));
    }
    let is_outside = |path: &String| places.is_some_and(|places| places.is_outside(command.directory.as_deref(), path));
    if !command.is_elsewhere && removed_trees(command).iter().any(is_outside) {
        return Some(Destruction::RemovalOutside);
    }
    is_publishing(command).then_some(Destruction::Publishing)
}

fn git(subcommand: &str, arguments: &Arguments<'_>) -> Option<Destruction> {
    if arguments.has("-h --help -n") || arguments.has_abbreviated("--dry-run") && !arguments.has("--no-dry-run") {
        return None;
    }
    let has_refspec = |sign| arguments.operands.iter().any(|refspec| refspec.len() > 1 && refspec.starts_with(sign));
    match subcommand {
        "push" if arguments.has_abbreviated("-f --force-with-lease --mirror") || has_refspec('+') => {
            Some(Destruction::ForcedPush)
        }
        "push" if arguments.has_abbreviated("-d --delete --prune") || has_refspec(':') => {
            Some(Destruction::RemoteDeletion)
        }
        "reset" => arguments.has_abbreviated("--hard").then_some(Destruction::HardReset),
        "clean" => Some(Destruction::GitClean),
        _ => None,
    }
}

fn removed_trees(command: &Command) -> Vec<String> {
    match command.program() {
        "rm" => {
            let arguments = Arguments::of(command.arguments(), "");
            let is_recursive = arguments.has_abbreviated("-r -R --recursive") && !arguments.has("--help");
            arguments.operands.into_iter().filter(|_| is_recursive).map(str::to_owned).collect()
        }
        _ => command.deleted_by_find(),
    }
}

fn is_publishing(command: &Command) -> bool {
    let program = command.program();
    let has_subcommand = |(programs, subcommand, with_value): &(&str, &str, &str)| {
        is_in(programs, program) && {
            let mut operands = Arguments::of(command.arguments(), with_value).operands;
            // Cargo's `+nightly`, and Yarn's `workspace NAME`.
            operands.retain(|operand| !operand.starts_with('+'));
            let skipped = if program == "yarn" && operands.first() == Some(&"workspace") { 2 } else { 0 };
            operands.get(skipped..).is_some_and(|rest| rest.starts_with(&subcommand.split(' ').collect::<Vec<_>>()))
        }
    };
    let arguments = Arguments::of(command.arguments(), "");
    let has_operand = |names| arguments.operands.iter().any(|operand| is_in(names, operand));
    let publishes = match program {
        "mvn" | "mvnw" => has_operand("deploy release:perform"),
        "gradle" | "gradlew" => has_operand("publish"),
        "docker" if arguments.has("--push") => has_operand("build bake"),
        "cargo" if arguments.has("-n") => false,
        "gh" if arguments.has("-d --draft") => false,
        _ => PUBLISHERS.iter().any(has_subcommand),
    };
    publishes && !arguments.has("-h --help --dry-run")
}
