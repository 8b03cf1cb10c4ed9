//! `--rdzv-conf`: `torchrun`'s settings of the rendezvous.

use std::str::FromStr;
use std::time::Duration;

/// These tune `torchrun`'s own connections. Ours dial again, and count silence by `--node-timeout`.
const NEEDLESS: [&str; 6] = [
    "close_timeout",
    "heartbeat_timeout",
    "keep_alive_interval",
    "keep_alive_max_attempt",
    "read_timeout",
    "use_libuv",
];

#[derive(Clone, Default)]
pub(super) struct RdzvConf {
    pub(super) join_timeout: Option<Duration>,
    pub(super) last_call_timeout: Option<Duration>,
    /// Whether this node serves the store, if the endpoint's name is not to decide that.
    pub(super) is_host: Option<bool>,
    /// The settings that have no effect here, though they might under `torchrun`.
    pub(super) ignored: Vec<String>,
}

impl FromStr for RdzvConf {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut conf = Self::default();
        for item in text.split(',').map(str::trim).filter(|item| !item.is_empty()) {
            let (key, value) =
                item.split_once('=').ok_or("expected KEY=VALUE, with commas between")?;
            let (key, value) = (key.trim(), value.trim().to_ascii_lowercase());
            let seconds = || match value.parse() {
                Ok(seconds) => Ok(Some(Duration::from_secs(seconds))),
                Err(_) => Err(format!("expected a whole number of seconds for {key}")),
            };
            match (key, &*value) {
                ("join_timeout", _) => conf.join_timeout = seconds()?,
                // The static rendezvous's name for it.
                ("timeout", _) => conf.join_timeout = conf.join_timeout.or(seconds()?),
                ("last_call_timeout", _) => conf.last_call_timeout = seconds()?,
                ("is_host", "1" | "true" | "t" | "yes" | "y") => conf.is_host = Some(true),
                ("is_host", "0" | "false" | "f" | "no" | "n") => conf.is_host = Some(false),
                ("is_host", _) => return Err("expected 1 or 0 for is_host".into()),
                ("store_type", "tcp") => {}
                _ if NEEDLESS.contains(&key) => {}
                _ => conf.ignored.push(item.into()),
            }
        }
        Ok(conf)
    }
}
