// Package store keeps the durable state of a server's brokers in one bbolt
// file. A commit is on disk when it returns.
//
// The file has a bucket for its format version, one for settings, and one for
// each realm, whose keys begin with a letter:
//
//	d NAME        a definition
//	l LANE LAST   a chunk: the entries that one commit appended, up to number LAST
//	l LANE ff…ff  the lane's state, with the ranges of its removed entries
//	b ID          a blob: a bucket that holds the entries of a large chunk
//	n ID          how many chunks share the blob, if more than one
//
// A chunk is written once and deleted when all its entries are removed. A blob
// has pages of its own, so bbolt never copies it to update a neighbour, and
// queues that got the same messages share it. Every value ends in a checksum.
package store

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime/debug"
	"time"

	bolt "go.etcd.io/bbolt"
	bolterrors "go.etcd.io/bbolt/errors"

	"github.com/ferrymq/ferry/internal/broker"
)

// FileName is the store's file in its directory.
const FileName = "ferry.db"

// Errors of Open. A read of a file that was damaged later is ErrDamaged too.
var (
	ErrInUse   = errors.New("in use by another server")
	ErrDamaged = errors.New("damaged")
	ErrVersion = errors.New("written by another release")
)

const (
	formatVersion = "1"
	formatBucket  = "format"
	versionKey    = "version"

	settingsBucket = "settings"
	realmPrefix    = "realm/"

	// lockWait lets a server that was just killed give up the file.
	lockWait = 500 * time.Millisecond
)

// A Store is an open file. It is safe for concurrent use.
type Store struct {
	db    *bolt.DB
	arena []byte // reused for a commit's values, under bbolt's write lock
}

// Options configure a Store.
type Options struct {
	// MaxSize bounds the file, in bytes; past it commits fail as they do on a
	// full disk. Zero is no limit.
	MaxSize int
}

// Open opens the store in dir, creating both if need be. It reads the whole
// file first, to check it.
func (o Options) Open(dir string) (*Store, error) {
	path := filepath.Join(dir, FileName)
	db, err := o.open(path)
	switch {
	case errors.Is(err, bolterrors.ErrTimeout):
		return nil, fmt.Errorf("store %s is %w; stop that one, or give this one another directory", path, ErrInUse)
	case errors.Is(err, ErrDamaged):
		return nil, fmt.Errorf("store %s is %w; restore it from a backup, or move it away to start empty", path, err)
	case err != nil:
		return nil, fmt.Errorf("store %s: %w", path, err)
	}
	return &Store{db: db}, nil
}

func (o Options) open(path string) (db *bolt.DB, err error) {
	if _, err = os.Stat(path); errors.Is(err, fs.ErrNotExist) {
		err = create(path)
	}
	if err == nil {
		err = verify(path)
	}
	if err != nil {
		return nil, err
	}
	err = guard(func() (err error) {
		db, err = bolt.Open(path, 0o600, &bolt.Options{
			Timeout:        lockWait,
			NoFreelistSync: true,
			FreelistType:   bolt.FreelistMapType,
			NoStatistics:   true,
			MaxSize:        o.MaxSize,
		})
		return err
	})
	return db, err
}

// create makes the file under another name first, so that one with its real
// name and no format is damaged for certain, and not merely new.
func create(path string) error {
	dir := filepath.Dir(path)
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	draft, err := os.CreateTemp(dir, FileName+".new*")
	if err != nil {
		return err
	}
	defer os.Remove(draft.Name())
	if err := draft.Close(); err != nil {
		return err
	}
	db, err := bolt.Open(draft.Name(), 0o600, &bolt.Options{NoFreelistSync: true})
	if err != nil {
		return err
	}
	err = db.Update(func(tx *bolt.Tx) error {
		format, err := tx.CreateBucket([]byte(formatBucket))
		if err != nil {
			return err
		}
		return format.Put([]byte(versionKey), []byte(formatVersion))
	})
	if err := errors.Join(err, db.Close()); err != nil {
		return err
	}
	if err := os.Link(draft.Name(), path); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	parent, err := os.Open(dir)
	if err != nil {
		return err
	}
	_ = parent.Sync() // not every system can sync a directory
	return parent.Close()
}

// Close closes the file. Close its brokers first.
func (s *Store) Close() error { return s.db.Close() }

func damaged(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrDamaged, fmt.Sprintf(format, args...))
}

// guard turns the panics and memory faults with which bbolt meets a damaged
// file into errors.
func guard(f func() error) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if p := recover(); p != nil {
			err = damaged("a page cannot be read (%v)", p)
		}
	}()
	return f()
}

func (s *Store) view(f func(*bolt.Tx) error) error {
	return guard(func() error { return s.db.View(f) })
}

func (s *Store) update(f func(*bolt.Tx) error) error {
	// The inner guard spares bbolt its own recovery, which reads every page.
	return guard(func() error {
		return s.db.Update(func(tx *bolt.Tx) error { return guard(func() error { return f(tx) }) })
	})
}

// Realm returns the part of the store that one broker uses.
func (s *Store) Realm(name string) broker.Store {
	return &realm{store: s, bucket: []byte(realmPrefix + name)}
}

// Realms lists the realms that have stored anything.
func (s *Store) Realms() (names []string, err error) {
	err = s.view(func(tx *bolt.Tx) error {
		return tx.ForEach(func(bucket []byte, _ *bolt.Bucket) error {
			if name, ok := bytes.CutPrefix(bucket, []byte(realmPrefix)); ok {
				names = append(names, string(name))
			}
			return nil
		})
	})
	return names, err
}

// Put writes settings of the server's own, all or none. A nil value deletes.
func (s *Store) Put(settings map[string][]byte) error {
	return s.update(func(tx *bolt.Tx) error {
		b, err := tx.CreateBucketIfNotExists([]byte(settingsBucket))
		if err != nil {
			return err
		}
		return putAll(b, settings)
	})
}

// List returns the settings whose keys begin with prefix.
func (s *Store) List(prefix string) (settings map[string][]byte, err error) {
	err = s.view(func(tx *bolt.Tx) (err error) {
		settings, err = listAll(tx.Bucket([]byte(settingsBucket)), prefix)
		return err
	})
	return settings, err
}
