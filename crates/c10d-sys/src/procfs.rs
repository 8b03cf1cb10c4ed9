//! What `/proc` tells.

use std::fs;
use std::str::FromStr;

/// The id of this run of the kernel.
pub fn boot_id() -> Option<String> {
    let id = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    Some(id.trim().to_owned()).filter(|id| !id.is_empty())
}

/// A field of `/proc/PID/stat`, by its number in proc(5), from 3 on.
pub fn stat_field<T: FromStr>(pid: u32, number: usize) -> Option<T> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The second field is the name, which may hold any byte.
    let after_name = str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?;
    after_name.split_whitespace().nth(number - 3)?.parse().ok()
}
