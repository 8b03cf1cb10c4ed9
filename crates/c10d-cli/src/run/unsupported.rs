//! What `torchrun` has and this launcher lacks.

use std::env;

use clap::CommandFactory;

use super::args::Args;
use super::output::say;

/// For a flag of `torchrun` that is missing here, what to do instead.
pub(crate) fn instead_of(flag: &str) -> Option<&'static str> {
    Some(match flag.trim_start_matches('-').replace('_', "-").as_str() {
        "monitor-interval" => "a rank's exit is seen at once, so leave it out",
        "logs-specs" => "use --log-dir, --redirects and --tee",
        "log-line-prefix-template" => "use --rank-prefix",
        "local-ranks-filter" | "duplicate-stdout-filters" | "duplicate-stderr-filters" => {
            "filter the output of --rank-prefix"
        }
        "local-addr" => "set C10D_SOCKET_IFNAME",
        "numa-binding" => "use --bind-to",
        "signals-to-handle" => {
            "SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1 and SIGUSR2 are forwarded"
        }
        "print-completion" => "use `c10d completions`",
        "start-method" | "event-log-handler" | "role" | "run-path" | "virtual-local-rank" => {
            "leave it out, or use torchrun"
        }
        _ => return None,
    })
}

/// Names each `PET_*` variable that is set and has no flag here.
pub(crate) fn warn_of_ignored_variables() {
    let command = Args::command();
    for (name, value) in env::vars_os() {
        if let Some(flag) = name.to_str().and_then(|name| name.strip_prefix("PET_"))
            && !value.is_empty()
            && command.get_arguments().all(|argument| argument.get_env() != Some(&name))
        {
            let advice = instead_of(&flag.to_ascii_lowercase());
            say(format_args!("PET_{flag} is ignored; {}", advice.unwrap_or("no flag reads it")));
        }
    }
}
