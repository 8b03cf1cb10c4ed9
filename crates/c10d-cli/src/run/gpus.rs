//! How many GPUs the ranks will see, found without loading CUDA.

use std::path::Path;
use std::{env, fs};

pub(super) fn count() -> usize {
    let names = fs::read_dir("/dev").into_iter().flatten().flatten().map(|entry| entry.file_name());
    let present =
        names.filter_map(|name| name.to_str()?.strip_prefix("nvidia")?.parse::<u32>().ok());
    match env::var("CUDA_VISIBLE_DEVICES") {
        // Under WSL all GPUs are behind this one file.
        Ok(list) if Path::new("/dev/dxg").exists() => visible(&list, usize::MAX),
        Ok(list) => visible(&list, present.count()),
        Err(_) => present.count(),
    }
}

/// CUDA reads the list up to its first entry that names no device.
fn visible(list: &str, present: usize) -> usize {
    let names_one = |entry: &&str| match entry.parse::<usize>() {
        Ok(index) => index < present,
        Err(_) => present > 0 && (entry.starts_with("GPU-") || entry.starts_with("MIG-")),
    };
    list.split(',').map(str::trim).take_while(names_one).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_list_ends_at_its_first_entry_that_names_no_device() {
        let cases = [
            ("3, 0", 2),
            ("0,4,1", 1),
            ("0,-1,1", 1),
            ("", 0),
            ("NoDevFiles", 0),
            ("GPU-8a,MIG-5c", 2),
        ];
        for (list, count) in cases {
            assert_eq!((visible(list, 4), visible(list, 0)), (count, 0), "{list}");
        }
    }
}
