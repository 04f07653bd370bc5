package store

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"syscall"

	bolt "go.etcd.io/bbolt"
	bolterrors "go.etcd.io/bbolt/errors"

	"github.com/ferrymq/ferry/internal/broker"
)

// verify reads the whole file without changing it. It comes before the real
// open, which meets damage with a panic that cannot be recovered.
func verify(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return err
	}
	if info.Size() == 0 {
		return damaged("the file is empty")
	}
	db, err := bolt.Open(path, 0, &bolt.Options{ReadOnly: true, Timeout: lockWait})
	if err != nil {
		_, ofPath := errors.AsType[*fs.PathError](err)
		_, ofSystem := errors.AsType[syscall.Errno](err)
		if ofPath || ofSystem || errors.Is(err, bolterrors.ErrTimeout) {
			return err
		}
		return damaged("%v", err)
	}
	defer db.Close()
	if info, err = file.Stat(); err != nil { // again, now that nobody writes
		return err
	}
	return guard(func() error {
		return db.View(func(tx *bolt.Tx) error {
			if tx.Size() > info.Size() {
				return damaged("it is cut short, to %d of its %d bytes", info.Size(), tx.Size())
			}
			pageSize := uint64(db.Info().PageSize)
			walk := pageWalk{file: file, pageSize: pageSize, seen: make([]bool, uint64(tx.Size())/pageSize)}
			if err := cmp.Or(walk.headers(), walk.tree(uint64(tx.Cursor().Bucket().Root()), nil)); err != nil {
				return err
			}
			return verifyBuckets(tx)
		})
	})
}

func verifyBuckets(tx *bolt.Tx) error {
	format := tx.Bucket([]byte(formatBucket))
	if format == nil {
		return damaged("it has no format version, so it may be another program's file")
	}
	if version := format.Get([]byte(versionKey)); string(version) != formatVersion {
		return fmt.Errorf("%w: its format is %.16q and this release reads %q; run the release that wrote it, or a later one",
			ErrVersion, version, formatVersion)
	}
	return tx.ForEach(func(name []byte, b *bolt.Bucket) error {
		switch {
		case string(name) == formatBucket:
			return nil
		case b == nil || string(name) != settingsBucket && !bytes.HasPrefix(name, []byte(realmPrefix)):
			return damaged("it has an unknown bucket %.32q", name)
		}
		return verifyBucket(b)
	})
}

// verifyBucket checks each value, that each key can be found, and that each
// entry of each lane is either there or removed.
func verifyBucket(b *bolt.Bucket) error {
	var previous []byte
	var present broker.Ranges // in the present lane
	finder := b.Cursor()
	for key, sealed := range scan(b, nil, nil) {
		if found, _ := finder.Seek(key); bytes.Compare(previous, key) >= 0 || !bytes.Equal(found, key) {
			return damaged("key %.32q is out of order", key)
		}
		previous = key
		var err error
		switch lane, seq, inLane := parseLaneKey(key); {
		case key[0] == blobTag:
			_, err = chunk{blob: binary.BigEndian.Uint64(key[1:])}.content(b)
		case !inLane:
			_, err = unseal(key, sealed)
		case seq == stateSeq:
			err = verifyLane(b, lane, present)
			present = nil
		default:
			var c chunk
			if c, err = decodeChunk(key, sealed); err == nil && c.blob != 0 && b.Bucket(idKey(blobTag, c.blob)) == nil {
				err = damaged("blob %d is missing", c.blob)
			}
			present.Add(c.Range)
		}
		if err != nil {
			return err
		}
	}
	if present != nil {
		return damaged("a lane has no state")
	}
	return nil
}

func verifyLane(b *bolt.Bucket, lane uint64, present broker.Ranges) error {
	state, err := readState(b, lane)
	if err != nil {
		return err
	}
	if present.Merge(state.Removed); len(present) != 1 || present[0] != (broker.Range{End: state.Next}) {
		return damaged("messages are missing from lane %d", lane)
	}
	return nil
}
