//! The format of PyTorch's `FileStore`: a log without a header, in which the last record wins.
//!
//! A record is a key and a value, each after its length as a `u32` in host order.
//!
//! | Key | Meaning |
//! |---|---|
//! | `/k` | The user's key `k` has this value |
//! | `-/k` | The key `k` was deleted |
//! | `>/k` | This item joined the queue `k`. PyTorch ignores the record |
//! | `</k` | The oldest item left the queue `k`. PyTorch ignores the record |
//! | `refcount/` | How many have the file open |
//! | `cleanup/` | How many have closed the file |

use crate::table::{KEY_LIMIT, KeyValues, Refusal};

pub(super) const DELETE: u8 = b'-';
pub(super) const PUSH: u8 = b'>';
pub(super) const POP: u8 = b'<';
pub(super) const OPENED: &[u8] = b"refcount/";
pub(super) const CLOSED: &[u8] = b"cleanup/";

pub(super) fn put(log: &mut Vec<u8>, key: &[u8], value: &[u8]) {
    for part in [key, value] {
        // A key or a value is less than the store's capacity, which is 2³².
        log.extend((part.len() as u32).to_ne_bytes());
        log.extend(part);
    }
}

fn take<'a>(log: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (len, rest) = log.split_first_chunk()?;
    let (part, rest) = rest.split_at_checked(u32::from_ne_bytes(*len) as usize)?;
    *log = rest;
    Some(part)
}

/// Whether the first record of `log` deletes a key or pops an item.
pub(super) fn frees(mut log: &[u8]) -> bool {
    matches!(take(&mut log), Some([DELETE | POP, ..]))
}

fn starts_like(bytes: &[u8], start: &[u8]) -> bool {
    bytes.iter().zip(start).all(|(a, b)| a == b)
}

/// Whether `bytes`, however few, could be the start of a record.
fn is_plausible(bytes: &[u8]) -> bool {
    let Some((len, key)) = bytes.split_first_chunk() else { return true };
    let starts = [b"/", &[DELETE][..], &[PUSH], &[POP], OPENED, CLOSED];
    (1..=KEY_LIMIT + 1).contains(&(u32::from_ne_bytes(*len) as usize))
        && starts.iter().any(|start| starts_like(key, start))
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Damage {
    /// No record starts at this offset.
    At(u64),
    Refused(Refusal),
}

/// Applies the whole records of `log`, which starts at `offset` in its file, and advances `offset`
/// past them. What is left over is a record whose writer died.
pub(super) fn replay(
    mut log: &[u8],
    contents: &mut KeyValues,
    offset: &mut u64,
) -> Result<(), Damage> {
    while !log.is_empty() {
        if !is_plausible(log) {
            return Err(Damage::At(*offset));
        }
        let before = log;
        let record = take(&mut log).and_then(|key| Some((key, take(&mut log)?)));
        let Some((key, value)) = record else {
            // A file with no whole record is a store only if it starts as every store does.
            let opening = [&(OPENED.len() as u32).to_ne_bytes(), OPENED].concat();
            return if *offset > 0 || starts_like(before, &opening) {
                Ok(())
            } else {
                Err(Damage::At(0))
            };
        };
        match key {
            [DELETE, key @ ..] => {
                contents.delete(key);
            }
            [PUSH, key @ ..] => contents.push(key, value.to_vec()).map_err(Damage::Refused)?,
            [POP, key @ ..] => {
                contents.pop(key);
            }
            _ => contents.set(key, value.to_vec()).map_err(Damage::Refused)?,
        }
        *offset += (before.len() - log.len()) as u64;
    }
    Ok(())
}
