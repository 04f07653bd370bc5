package store

import (
	"errors"
	"maps"
	"slices"

	bolt "go.etcd.io/bbolt"

	"github.com/ferrymq/ferry/internal/broker"
)

const (
	// chunkSize is about the most that is read back, or freed, at once.
	chunkSize = 128 << 10
	// maxInline is the largest chunk that needs no blob.
	maxInline = 1 << 10
	// arenaSize is how much of a commit needs no new memory.
	arenaSize = 2 << 20
)

func putAll(b *bolt.Bucket, definitions map[string][]byte) error {
	// bbolt inserts keys in order much faster than at random.
	for _, name := range slices.Sorted(maps.Keys(definitions)) {
		key := append([]byte{definitionTag}, name...)
		var err error
		if value := definitions[name]; value == nil {
			err = b.Delete(key)
		} else {
			err = b.Put(key, seal(key, slices.Clip(value)))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// A commit is one transaction on a realm.
type commit struct {
	bucket *bolt.Bucket
	arena  []byte
	blobs  map[blobKey]*blob // made in this commit; nil if none can be shared
}

// A blobKey finds a blob that may hold the same entries.
type blobKey struct {
	firstID string
	count   int
}

type blob struct {
	id      uint64
	entries []broker.Entry
	sharers uint64
}

func (r *realm) Commit(changes *broker.Changes) error {
	return r.store.update(func(tx *bolt.Tx) error {
		b, err := tx.CreateBucketIfNotExists(r.bucket)
		if err != nil {
			return err
		}
		b.FillPercent = 0.9 // most keys are added at the end of a run
		if err := putAll(b, changes.Definitions); err != nil {
			return err
		}
		if r.store.arena == nil {
			r.store.arena = make([]byte, arenaSize)
		}
		c := commit{bucket: b, arena: r.store.arena}
		if len(changes.Lanes) > 1 {
			c.blobs = map[blobKey]*blob{}
		}
		for i := range changes.Lanes {
			if err := c.changeLane(&changes.Lanes[i]); err != nil {
				return err
			}
		}
		return nil
	})
}

// buffer returns an empty slice with this much room, good until the commit ends.
func (c *commit) buffer(size int) (b []byte) {
	if size > len(c.arena) {
		return make([]byte, 0, size)
	}
	b, c.arena = c.arena[:0:size], c.arena[size:]
	return b
}

func (c *commit) changeLane(change *broker.LaneChange) error {
	key := laneKey(change.ID, stateSeq)
	if change.Deleted {
		all := broker.Range{End: stateSeq}
		return errors.Join(c.deleteChunks(change.ID, all, broker.Ranges{all}), c.bucket.Delete(key))
	}
	state, err := readState(c.bucket, change.ID)
	if err != nil {
		return err
	}
	state.LaneInfo = change.LaneInfo
	stored := state.Next
	// After a commit that failed and was written all the same, some are here.
	fresh := change.Appended
	for len(fresh) > 0 && fresh[0].Seq < stored {
		fresh = fresh[1:]
	}
	if state.Next += uint64(len(fresh)); state.Next == 0 {
		return nil
	}

	removed := slices.Concat(change.Removed, change.Moved)
	for _, r := range removed {
		state.Removed.Add(broker.Range{Start: r.Start, End: min(r.End, state.Next)})
	}
	for _, r := range removed {
		if r.Start < stored {
			if err := c.deleteChunks(change.ID, r, state.Removed); err != nil {
				return err
			}
		}
	}
	if err := c.appendChunks(change.ID, fresh, state.Removed); err != nil {
		return err
	}
	maps.Copy(state.Marks, change.Marks)
	maps.DeleteFunc(state.Marks, func(seq uint64, _ broker.Mark) bool { return state.Removed.Has(seq) })
	return c.bucket.Put(key, seal(key, appendState(make([]byte, 0, 64), &state)))
}

// deleteChunks deletes the chunks that overlap r and have nothing left.
func (c *commit) deleteChunks(lane uint64, r broker.Range, removed broker.Ranges) error {
	var spent []chunk
	for ch, err := range chunksFrom(c.bucket, lane, r.Start) {
		if err != nil {
			return err
		}
		if ch.Start >= r.End {
			break
		}
		if removed.Covers(ch.Range) {
			spent = append(spent, ch)
		}
	}
	for _, ch := range slices.Backward(spent) {
		if err := c.bucket.Delete(laneKey(lane, ch.End-1)); err != nil {
			return err
		}
		if ch.blob != 0 {
			if err := c.releaseBlob(ch.blob); err != nil {
				return err
			}
		}
	}
	return nil
}

func (c *commit) releaseBlob(id uint64) error {
	key := idKey(sharersTag, id)
	sealed := c.bucket.Get(key)
	if sealed == nil {
		return c.bucket.DeleteBucket(idKey(blobTag, id))
	}
	value, err := unseal(key, sealed)
	if err != nil {
		return err
	}
	r := reader(value)
	return c.setSharers(id, r.number()-1)
}

func (c *commit) setSharers(id, sharers uint64) error {
	key := idKey(sharersTag, id)
	if sharers == 1 {
		return c.bucket.Delete(key)
	}
	return c.bucket.Put(key, seal(key, appendNumbers(nil, sharers)))
}

// appendChunks writes entries, but for runs that are removed already.
func (c *commit) appendChunks(lane uint64, entries []broker.Entry, removed broker.Ranges) error {
	for len(entries) > 0 {
		n, size := 1, maxEncodedSize(&entries[0])
		for ; n < len(entries) && size+maxEncodedSize(&entries[n]) <= chunkSize; n++ {
			size += maxEncodedSize(&entries[n])
		}
		run := entries[:n]
		entries = entries[n:]
		if removed.Covers(broker.Range{Start: run[0].Seq, End: run[n-1].Seq + 1}) {
			continue
		}
		const framing = 32
		var value []byte
		if size <= maxInline {
			value = appendEntries(appendNumbers(c.buffer(size+framing), uint64(n), 0), run)
		} else {
			id, err := c.blobFor(run, size+framing)
			if err != nil {
				return err
			}
			value = appendNumbers(c.buffer(framing), uint64(n), id)
		}
		key := laneKey(lane, run[n-1].Seq)
		if err := c.bucket.Put(key, seal(key, value)); err != nil {
			return err
		}
	}
	return nil
}

// blobFor writes entries to a blob, unless another lane has just done so.
func (c *commit) blobFor(entries []broker.Entry, size int) (uint64, error) {
	lookup := blobKey{entries[0].Record.ID(), len(entries)}
	if known := c.blobs[lookup]; known != nil && slices.EqualFunc(known.entries, entries, sameContent) {
		known.sharers++
		return known.id, c.setSharers(known.id, known.sharers)
	}
	id, err := c.bucket.NextSequence()
	if err != nil {
		return 0, err
	}
	if c.blobs != nil {
		c.blobs[lookup] = &blob{id: id, entries: entries, sharers: 1}
	}
	key := idKey(blobTag, id)
	b, err := c.bucket.CreateBucket(key)
	if err != nil {
		return 0, err
	}
	return id, b.Put(blobDataKey, seal(key, appendEntries(c.buffer(size), entries)))
}

func sameContent(x, y broker.Entry) bool {
	return x.Record == y.Record && x.At == y.At && x.Attempt == y.Attempt && reasonOf(&x) == reasonOf(&y)
}
