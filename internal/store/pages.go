package store

import (
	"bytes"
	"encoding/binary"
	"hash/fnv"
	"io"
)

// A pageWalk checks bbolt's tree of pages by reading the file itself. bbolt
// trusts that tree: on a bad one it may loop, give away pages that are in use,
// or panic in a goroutine of its own, where nothing can recover.
type pageWalk struct {
	file     io.ReaderAt
	pageSize uint64
	seen     []bool // by page
}

// The parts of bbolt's file format, version 2.
const (
	pageHeaderSize = 16 // id uint64; flags, count uint16; overflow uint32
	elementSize    = 16 // branch: pos, key size uint32; page uint64. Leaf: flags, pos, key size, value size uint32
	metaSize       = 56 // and then its FNV-1a hash
	branchPage     = 1
	leafPage       = 2
	bucketElement  = 1
)

var native = binary.NativeEndian

// headers checks both header pages. With one bad, bbolt would silently go back
// to the commit before the last. A crash does not tear one: it is in one sector.
func (w *pageWalk) headers() error {
	for id := range uint64(2) {
		meta, err := w.read(id, pageHeaderSize, metaSize+8)
		if err != nil {
			return err
		}
		hash := fnv.New64a()
		if hash.Write(meta[:metaSize]); hash.Sum64() != native.Uint64(meta[metaSize:]) {
			return damaged("header page %d fails its checksum", id)
		}
	}
	return nil
}

func (w *pageWalk) read(id, offset, size uint64) ([]byte, error) {
	b := make([]byte, size)
	_, err := w.file.ReadAt(b, int64(id*w.pageSize+offset))
	return b, err
}

// tree checks a page and all below it. Its keys may not sort before lowest.
func (w *pageWalk) tree(id uint64, lowest []byte) error {
	bad := func() error { return damaged("page %d is overwritten", id) }
	if id < 2 || id >= uint64(len(w.seen)) {
		return bad()
	}
	header, err := w.read(id, 0, pageHeaderSize)
	if err != nil {
		return err
	}
	kind, count, span := native.Uint16(header[8:]), uint64(native.Uint16(header[10:])), uint64(native.Uint32(header[12:]))+1
	size := span * w.pageSize
	if native.Uint64(header) != id || kind != leafPage && (kind != branchPage || count == 0) ||
		id+span > uint64(len(w.seen)) || pageHeaderSize+count*elementSize > size {
		return bad()
	}
	for page := id; page < id+span; page++ {
		if w.seen[page] {
			return bad()
		}
		w.seen[page] = true
	}
	elements, err := w.read(id, pageHeaderSize, count*elementSize)
	if err != nil {
		return err
	}

	// Keys and values follow the elements, with no gaps.
	at := pageHeaderSize + count*elementSize
	for i := range count {
		e := elements[i*elementSize:]
		field := func(n int) uint64 { return uint64(native.Uint32(e[4*n:])) }
		flags, pos, keySize, valueSize := field(0), field(1), field(2), field(3)
		if kind == branchPage {
			flags, pos, keySize, valueSize = 0, field(0), field(1), 0
		}
		if pageHeaderSize+i*elementSize+pos != at || at+keySize+valueSize > size || flags > bucketElement {
			return bad()
		}
		if kind == branchPage || i == 0 {
			key, err := w.read(id, at, keySize)
			if err != nil {
				return err
			}
			if bytes.Compare(key, lowest) < 0 {
				return bad()
			}
			if lowest = key; kind == branchPage {
				if err := w.tree(native.Uint64(e[8:]), key); err != nil {
					return err
				}
			}
		}
		if flags == bucketElement {
			if err := w.bucket(id, at+keySize); err != nil {
				return err
			}
		}
		at += keySize + valueSize
	}
	return nil
}

// bucket checks the pages of the bucket whose header is at an offset in a page.
func (w *pageWalk) bucket(id, offset uint64) error {
	const headerSize = 16 // root page, sequence uint64
	b, err := w.read(id, offset, headerSize+pageHeaderSize)
	if root := native.Uint64(b); root != 0 {
		return w.tree(root, nil)
	}
	if err == nil && native.Uint16(b[headerSize+8:]) != leafPage { // an inline bucket's page follows
		return damaged("page %d is overwritten", id)
	}
	return err
}
