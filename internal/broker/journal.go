package broker

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"
)

const (
	// maxUnsavedBytes is how far publishers may run ahead of the Store, and how
	// far a queue's consumers may with their retries and dead letters.
	maxUnsavedBytes = 8 << 20
	// ackDelay is how long acknowledgements wait for a commit to ride on.
	ackDelay = 50 * time.Millisecond
	// retryDelay spaces out the commits to a failing Store.
	retryDelay = 250 * time.Millisecond
)

// A journal is what a Broker has yet to write. Memory is always the truth, so
// what a failed commit held is kept and written later.
type journal struct {
	lanes        []*lane // the dirty ones
	definitions  map[string][]byte
	unsavedBytes int
	waiters      []func(error) // for the next commit

	due      bool // the writer has a reason to commit again
	writing  bool
	defining bool // the commit under way has definitions
	writer   sync.WaitGroup
	later    alarm // starts the writer
	failure  error // of the last commit
}

// touch notes that a stored lane has changed.
func (b *Broker) touch(l *lane, urgent bool) {
	j := &b.journal
	if !l.dirty {
		l.dirty = true
		j.lanes = append(j.lanes, l)
	}
	if urgent && j.failure == nil {
		b.commitSoon()
	} else if j.later.at == 0 {
		b.clock.set(&j.later, after(ackDelay))
	}
}

// define keeps a definition in the Store, if there is one.
func (b *Broker) define(key string, value []byte) {
	if b.opts.Store == nil {
		return
	}
	if b.journal.definitions == nil {
		b.journal.definitions = map[string][]byte{}
	}
	b.journal.definitions[key] = value
	b.commitSoon()
}

func (b *Broker) forget(key string) { b.define(key, nil) }

func (b *Broker) commitSoon() {
	j := &b.journal
	j.due = true
	if !j.writing && !b.closed {
		j.writing = true
		j.writer.Go(b.write)
	}
}

// AfterSync calls done, which must not block, once every change so far is on
// disk or a commit has failed. With no Store it calls it at once.
func (b *Broker) AfterSync(done func(error)) {
	b.mu.Lock()
	var err error
	if b.opts.Store != nil {
		if !b.closed {
			b.awaitCommit(done)
			b.mu.Unlock()
			return
		}
		err = ErrClosed
	}
	b.mu.Unlock()
	done(err)
}

// AfterDefined is AfterSync for declarations, bindings and metadata alone. When
// those are on disk already it calls done at once, so that consumers can come
// and drain a full disk.
func (b *Broker) AfterDefined(done func(error)) {
	b.mu.Lock()
	saved := len(b.journal.definitions) == 0 && !b.journal.defining
	b.mu.Unlock()
	if saved {
		done(nil)
	} else {
		b.AfterSync(done)
	}
}

// Sync waits for AfterSync.
func (b *Broker) Sync(ctx context.Context) error { return await(ctx, b.AfterSync) }

// SyncDefined waits for AfterDefined.
func (b *Broker) SyncDefined(ctx context.Context) error { return await(ctx, b.AfterDefined) }

func await(ctx context.Context, start func(done func(error))) error {
	result := make(chan error, 1)
	start(func(err error) { result <- err })
	select {
	case err := <-result:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (b *Broker) awaitCommit(done func(error)) {
	b.journal.waiters = append(b.journal.waiters, done)
	b.commitSoon()
}

// write commits until nothing is due. What arrives during one commit is the
// group of the next, so nothing ever waits for company.
func (b *Broker) write() {
	b.mu.Lock()
	defer b.unlock()
	for b.journal.due && !b.closed {
		b.commit()
	}
	b.journal.writing = false
}

func (b *Broker) closeJournal() error {
	if b.opts.Store == nil {
		return nil
	}
	j := &b.journal
	for {
		j.writer.Wait()
		b.mu.Lock()
		if !j.writing {
			break
		}
		b.mu.Unlock() // another Close is committing
	}
	defer b.mu.Unlock()
	j.writing = true
	b.commit()
	j.writing = false
	return j.failure
}

// commit writes the journal and tells the waiters. It is called with the lock
// held, and releases it meanwhile.
func (b *Broker) commit() {
	j := &b.journal
	lanes, waiters := j.lanes, j.waiters
	changes := &Changes{Definitions: j.definitions, Lanes: make([]LaneChange, len(lanes))}
	for i, l := range lanes {
		l.change.LaneInfo, l.change.Appended = l.LaneInfo, l.unsaved
		changes.Lanes[i] = l.change
		l.change, l.dirty = LaneChange{}, false
	}
	j.lanes, j.waiters, j.definitions, j.due = nil, nil, nil, false
	j.defining = len(changes.Definitions) > 0
	b.clock.set(&j.later, 0)
	b.unlock()

	var err error
	empty := len(lanes) == 0 && len(changes.Definitions) == 0
	if !empty {
		err = b.save(changes)
	}
	if err == nil {
		tell(waiters, nil)
	}

	b.mu.Lock()
	j.failure, j.defining = err, false
	b.updateBlocked()
	if err != nil {
		b.keep(lanes, changes)
		b.mu.Unlock()
		tell(waiters, err) // after Blocked, so that a client knows not to send again
		b.mu.Lock()
		return
	}
	if !empty {
		b.stats.Commits++
	}
	for i, l := range lanes {
		saved := changes.Lanes[i].Appended
		bytes := 0
		for k := range saved {
			bytes += saved[k].size()
		}
		l.countUnsaved(-bytes)
		l.unsaved = dropFirst(l.unsaved, len(saved))
	}
}

func tell(waiters []func(error), err error) {
	for _, done := range waiters {
		done(err)
	}
}

// dropFirst reuses the array while entries keep coming, and frees it otherwise.
func dropFirst(entries []Entry, n int) []Entry {
	if n == len(entries) {
		return nil
	}
	return slices.Delete(entries, 0, n)
}

// save commits c. If that fails it commits only c's deletions, since a full
// disk needs those to make room, and tries again.
func (b *Broker) save(c *Changes) error {
	err := b.opts.Store.Commit(c)
	if err == nil {
		return nil
	}
	var deletions Changes
	for _, l := range c.Lanes {
		// A lane that was emptied by moves must outlive their arrival.
		deleted := l.Deleted && len(l.Moved) == 0
		if deleted || len(l.Removed) > 0 {
			deletions.Lanes = append(deletions.Lanes, LaneChange{LaneInfo: l.LaneInfo, Deleted: deleted, Removed: l.Removed})
		}
	}
	if len(deletions.Lanes) == 0 || b.opts.Store.Commit(&deletions) != nil {
		return err
	}
	return b.opts.Store.Commit(c)
}

// keep puts failed changes back in the journal, behind any newer ones.
func (b *Broker) keep(lanes []*lane, failed *Changes) {
	j := &b.journal
	b.clock.set(&j.later, after(retryDelay))
	j.definitions = overlay(failed.Definitions, j.definitions)
	for i, l := range lanes {
		old := failed.Lanes[i]
		l.change.Deleted = l.change.Deleted || old.Deleted
		l.change.Removed.Merge(old.Removed)
		l.change.Moved.Merge(old.Moved)
		l.change.Marks = overlay(old.Marks, l.change.Marks)
		b.touch(l, false)
	}
}

func overlay[K comparable, V any](older, newer map[K]V) map[K]V {
	if older == nil {
		return newer
	}
	maps.Copy(older, newer)
	return older
}

// awaitRoom waits, with the lock released, while the journal is full.
func (b *Broker) awaitRoom(ctx context.Context) error {
	for b.journal.unsavedBytes > maxUnsavedBytes && b.journal.failure == nil && !b.closed {
		committed := make(chan struct{})
		b.awaitCommit(func(error) { close(committed) })
		b.unlock()
		select {
		case <-committed:
		case <-ctx.Done():
		}
		b.mu.Lock()
		if err := ctx.Err(); err != nil {
			return err
		}
	}
	return nil
}
