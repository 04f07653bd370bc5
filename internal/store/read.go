package store

import (
	"bytes"
	"iter"
	"slices"

	bolt "go.etcd.io/bbolt"

	"github.com/ferrymq/ferry/internal/broker"
)

// A realm is one broker's bucket.
type realm struct {
	store  *Store
	bucket []byte
}

// scan yields the keys from one on, while they begin with prefix. A nil bucket
// has none.
func scan(b *bolt.Bucket, from, prefix []byte) iter.Seq2[[]byte, []byte] {
	return func(yield func(key, value []byte) bool) {
		if b == nil {
			return
		}
		c := b.Cursor()
		for key, value := c.Seek(from); key != nil && bytes.HasPrefix(key, prefix); key, value = c.Next() {
			if !yield(key, value) {
				return
			}
		}
	}
}

// chunksFrom yields a lane's chunks, from the one that holds a number on.
func chunksFrom(b *bolt.Bucket, lane, from uint64) iter.Seq2[chunk, error] {
	return func(yield func(chunk, error) bool) {
		for key, value := range scan(b, laneKey(lane, from), idKey(laneTag, lane)) {
			if _, last, _ := parseLaneKey(key); last == stateSeq || !yield(decodeChunk(key, value)) {
				return
			}
		}
	}
}

func listAll(b *bolt.Bucket, prefix string) (map[string][]byte, error) {
	found := map[string][]byte{}
	start := append([]byte{definitionTag}, prefix...)
	for key, sealed := range scan(b, start, start) {
		value, err := unseal(key, sealed)
		if err != nil {
			return nil, err
		}
		found[string(key[1:])] = bytes.Clone(value)
	}
	return found, nil
}

// readState returns a state whose Next is 0 for a lane that is not there.
func readState(b *bolt.Bucket, lane uint64) (broker.LaneState, error) {
	key := laneKey(lane, stateSeq)
	sealed := b.Get(key)
	if sealed == nil {
		return broker.LaneState{Marks: map[uint64]broker.Mark{}}, nil
	}
	value, err := unseal(key, sealed)
	if err != nil {
		return broker.LaneState{}, err
	}
	return decodeState(lane, value), nil
}

// content returns a chunk's encoded entries.
func (c chunk) content(b *bolt.Bucket) ([]byte, error) {
	if c.blob == 0 {
		return c.entries, nil
	}
	key := idKey(blobTag, c.blob)
	blob := b.Bucket(key)
	if blob == nil {
		return nil, damaged("blob %d is missing", c.blob)
	}
	return unseal(key, blob.Get(blobDataKey))
}

func (r *realm) Load() (definitions map[string][]byte, lanes []broker.LaneState, err error) {
	err = r.store.view(func(tx *bolt.Tx) (err error) {
		b := tx.Bucket(r.bucket)
		if definitions, err = listAll(b, ""); err != nil || b == nil {
			return err
		}
		c := b.Cursor()
		for key, _ := c.Seek([]byte{laneTag}); ; {
			lane, _, ok := parseLaneKey(key)
			if !ok {
				return nil
			}
			state, err := readState(b, lane)
			if err != nil {
				return err
			}
			lanes = append(lanes, state)
			key, _ = c.Seek(laneKey(lane+1, 0))
		}
	})
	return definitions, lanes, err
}

func (r *realm) Read(lane, from uint64) (entries []broker.Entry, err error) {
	const enough = chunkSize / 4
	err = r.store.view(func(tx *bolt.Tx) error {
		b := tx.Bucket(r.bucket)
		if b == nil {
			return nil
		}
		state, err := readState(b, lane)
		if err != nil {
			return err
		}
		keep := func(seq uint64) bool { return seq >= from && !state.Removed.Has(seq) }
		size := 0
		for c, err := range chunksFrom(b, lane, from) {
			if err != nil {
				return err
			}
			content, err := c.content(b)
			if err != nil {
				return err
			}
			entries = decodeEntries(slices.Grow(entries, int(c.End-c.Start)), c.Range, content, keep)
			if size += len(content); size >= enough && len(entries) > 0 {
				break
			}
		}
		return nil
	})
	return entries, err
}
