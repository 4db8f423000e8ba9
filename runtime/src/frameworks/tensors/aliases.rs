//! Where tensors' aliases come from, and when those of freed tensors are unmapped.

use std::fmt::Display;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashMap;

use super::{Book, Request, Tensor, Tensors};
use crate::cuda::{self, Stream};
use crate::frameworks::budget::{Budget, Need};
use crate::frameworks::shelf::Alias;
use crate::frameworks::{bounds, revocations};
use crate::objects::{Object, Source, State};
use crate::process::Runtime;

/// Bounds the page tables that graphs' pools take.
const MOST_PINNED: usize = 1 << 15;

impl Tensors {
    /// An alias for the block of `request`: one that is kept, or else a new one.
    pub(super) fn alias(
        &self,
        runtime: &Runtime,
        book: &mut Book,
        request: Request,
    ) -> Option<Alias> {
        let Request {
            block,
            size,
            stream,
            ..
        } = request;
        let owner = runtime.objects.read().owner(block.start).cloned();
        let Some(segment) = owner.filter(|owner| owner.placed && owner.source == Source::Device)
        else {
            return lack(
                runtime,
                "their memory is not from cudaMalloc, as with expandable_segments",
            );
        };
        let context = segment.context?;
        let make = |budget: &mut Budget| {
            let made = budget.spend(|| {
                let _relaxed = cuda::Relaxed::new();
                runtime.allocator.lock().alias(segment.base, block.pages())
            });
            self.aliases_made.fetch_add(1, Relaxed);
            made.map_or_else(
                |why| lack(runtime, why),
                |pages| {
                    Some(Alias {
                        start: pages.start,
                        block,
                        stream,
                        context,
                        device: request.device,
                        published: false,
                    })
                },
            )
        };
        const CHURN: &str = "their sizes and places changed too often";

        if request.in_pool {
            if let Some(&alias) = book.pinned.get(&(block, size)) {
                return Some(alias);
            }
            // What a capture costs is paid once, for all replays.
            let affordable = runtime.captures.any() || book.budget.affords(Need::Guards);
            if !affordable || book.pinned.len() == MOST_PINNED {
                return lack(runtime, CHURN);
            }
            let alias = make(&mut book.budget)?;
            book.pinned.insert((block, size), alias);
            return Some(alias);
        }

        // From here on in its stream the block is another tensor's, whatever other streams do.
        if book.shelf.any_condemned() {
            let _ = runtime.captures.exclude(|| {
                let overlaps = |old: &Alias| old.block.end() > block.start;
                let overlapped = book
                    .shelf
                    .take_condemned(segment.base..block.end(), overlaps);
                self.revoke(runtime, book, stream, overlapped);
                Ok(())
            });
        }
        let must_rest = book.budget.affords(Need::Quarantine);
        if let Some(alias) = book.shelf.take(block, must_rest) {
            Some(alias)
        } else if book.shelf.has_parked(block) || book.budget.affords(Need::Guards) {
            make(&mut book.budget).or_else(|| book.shelf.take(block, false))
        } else {
            lack(runtime, CHURN)
        }
    }

    fn revoke(&self, runtime: &Runtime, book: &mut Book, stream: Stream, aliases: Vec<Alias>) {
        if !aliases.is_empty() {
            for kept in book
                .budget
                .spend(|| self.revocations.revoke(runtime, stream, aliases))
            {
                book.shelf.condemn(kept);
            }
        }
        self.any_condemned
            .store(book.shelf.any_condemned(), Relaxed);
    }

    /// Revokes the condemned aliases that only their own stream can still be using. Work in other
    /// streams may use a freed tensor harmlessly, until its block is taken again.
    pub(super) fn revoke_unused(&self, runtime: &Runtime, book: &mut Book) {
        self.any_condemned.store(true, Relaxed);
        if !runtime.is_exiting() {
            let _ = runtime.captures.exclude(|| {
                self.revoke_in_streams(runtime, book);
                Ok(())
            });
        }
    }

    fn revoke_in_streams(&self, runtime: &Runtime, book: &mut Book) {
        let busy = revocations::busy_streams(runtime);
        if busy.len() > 1 {
            return;
        }
        let unused = |alias: &Alias| {
            book.streams.contains(&alias.stream)
                && alias.stream != Stream::PER_THREAD
                && busy
                    .iter()
                    .all(|&busy| busy == (alias.context, alias.stream))
        };
        let mut by_stream = FxHashMap::<_, Vec<Alias>>::default();
        for alias in book.shelf.take_condemned(0..u64::MAX, unused) {
            by_stream
                .entry((alias.context, alias.stream))
                .or_default()
                .push(alias);
        }
        for ((_, stream), aliases) in by_stream {
            self.revoke(runtime, book, stream, aliases);
        }
    }

    /// Unmaps what other streams kept mapped, if they are done by now.
    #[inline]
    pub fn catch_up(&self, runtime: &Runtime) {
        if self.any_condemned.load(Relaxed) {
            self.revoke_unused(runtime, &mut self.book.lock());
        }
    }

    pub fn stream_destroyed(&self, stream: Stream) {
        self.book.lock().streams.remove(&stream);
    }

    /// Closes the aliases of memory that has been freed, and that no queued work uses.
    pub fn segment_freed(&self, runtime: &Runtime, segment: &Object) {
        if self.aliases_made.load(Relaxed) == 0 {
            return;
        }
        let range: Range<u64> = segment.extent.clone();
        let inside = |tensor: &Tensor| range.contains(&tensor.request.block.start);
        let mut book = self.book.lock();
        let mut aliases = book.shelf.clear(&range);
        aliases.extend(self.revocations.clear(&range));
        let stocked = book
            .stock
            .remove(|(alias, _)| range.contains(&alias.block.start));
        aliases.extend(stocked.into_iter().map(|(alias, _)| alias));
        book.pinned.retain(|(block, _), alias| {
            aliases.extend(range.contains(&block.start).then_some(*alias));
            !range.contains(&block.start)
        });
        // Only a reset takes a segment from under live tensors. The framework still frees those.
        for tensor in book.live.values_mut().filter(|tensor| inside(tensor)) {
            aliases.extend(tensor.alias.take().filter(|_| !tensor.request.in_pool));
        }
        book.checkpoints.retain(|_, tensors| {
            tensors.retain(|tensor| !inside(tensor));
            !tensors.is_empty()
        });
        let state = State::Freed(gpusafe_stacks::capture());
        for &alias in &aliases {
            bounds::withdraw(runtime, alias, state);
        }
        let _relaxed = cuda::Relaxed::new();
        revocations::close(runtime, aliases);
    }
}

fn lack(runtime: &Runtime, why: impl Display) -> Option<Alias> {
    runtime.note(format!("some tensors have no guard pages: {why}"));
    None
}
