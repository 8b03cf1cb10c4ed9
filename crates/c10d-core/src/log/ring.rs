//! The latest entries of a log.

/// A power of two, so that finding an entry takes no division.
const CAPACITY: usize = super::record::CAPACITY.next_power_of_two();

/// The latest [`CAPACITY`] entries, numbered from 0. It takes memory as it fills.
#[derive(Debug)]
pub(super) struct Ring<T> {
    /// Entry number `n` is at `n % CAPACITY`.
    entries: Vec<T>,
    next: u64,
}

impl<T> Default for Ring<T> {
    fn default() -> Self {
        Self { entries: Vec::new(), next: 0 }
    }
}

#[inline]
fn index(number: u64) -> usize {
    (number % CAPACITY as u64) as usize
}

impl<T: Default> Ring<T> {
    /// How many entries there have ever been.
    pub(super) fn count(&self) -> u64 {
        self.next
    }

    /// The next number, and its place. That may still hold the entry which it replaces.
    #[inline]
    pub(super) fn advance(&mut self) -> (u64, &mut T) {
        if self.entries.len() < CAPACITY {
            self.grow();
        }
        let number = self.next;
        self.next += 1;
        (number, &mut self.entries[index(number)])
    }

    #[inline(never)]
    fn grow(&mut self) {
        self.entries.push(T::default());
    }

    /// The number of the entry whose place this one takes.
    pub(super) fn replaced_by(number: u64) -> Option<u64> {
        number.checked_sub(CAPACITY as u64)
    }

    /// An entry, unless it has been replaced.
    #[inline]
    pub(super) fn get_mut(&mut self, number: u64) -> Option<&mut T> {
        (self.next - number <= CAPACITY as u64).then(|| &mut self.entries[index(number)])
    }

    /// The entries, oldest first.
    pub(super) fn iter(&self) -> impl Iterator<Item = &T> {
        let numbers = self.next - self.entries.len() as u64..self.next;
        numbers.map(|number| &self.entries[index(number)])
    }
}
