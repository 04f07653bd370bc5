package server

import (
	"sync"

	"github.com/ferrymq/ferry/transport/realm/internal/ext"
)

// extFeeds are a client's streams and watches. Their frames are made only when
// the socket can take them, so a client that stops reading costs one write's
// worth of memory, and the broker never waits for it.
type extFeeds struct {
	wake func() // the writer

	// pulling is held while a feed is pulled, and taken before the broker's lock.
	pulling sync.Mutex

	mu      sync.Mutex // taken under the broker's lock
	waiting []*extFeed
}

// An extFeed is one source of frames.
type extFeed struct {
	// pull appends frames, and reports whether there may be more. It is nil
	// unless the feed is open, and guarded by extFeeds.pulling.
	pull    func(dst []byte) (_ []byte, more bool)
	waiting bool // guarded by extFeeds.mu
}

func (fs *extFeeds) open(f *extFeed, pull func([]byte) ([]byte, bool)) {
	fs.pulling.Lock()
	f.pull = pull
	fs.pulling.Unlock()
	fs.ready(f)
}

// close stops a feed. A frame that is sent afterwards follows all of the feed's.
func (fs *extFeeds) close(f *extFeed) {
	fs.pulling.Lock()
	defer fs.pulling.Unlock()
	f.pull = nil
}

// idle reports whether every frame that the feeds had has been made.
func (fs *extFeeds) idle() bool {
	fs.pulling.Lock()
	defer fs.pulling.Unlock()
	fs.mu.Lock()
	defer fs.mu.Unlock()
	return len(fs.waiting) == 0
}

// ready gives a feed a turn. It does not block.
func (fs *extFeeds) ready(f *extFeed) {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	if !f.waiting {
		f.waiting, fs.waiting = true, append(fs.waiting, f)
		fs.wake()
	}
}

func (fs *extFeeds) next() (f *extFeed) {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	if len(fs.waiting) == 0 {
		return nil
	}
	f, fs.waiting[0] = fs.waiting[0], nil
	if f.waiting = false; len(fs.waiting) == 1 {
		fs.waiting = fs.waiting[:0] // keeps the array
	} else {
		fs.waiting = fs.waiting[1:]
	}
	return f
}

// fill pulls the feeds in turn, for about one write.
func (fs *extFeeds) fill(dst []byte) []byte {
	fs.pulling.Lock()
	defer fs.pulling.Unlock()
	for start := len(dst); ; {
		if len(dst)-start >= ext.BatchSize {
			fs.wake()
			break
		}
		f := fs.next()
		if f == nil {
			break
		}
		if f.pull == nil {
			continue
		}
		var more bool
		if dst, more = f.pull(dst); more {
			fs.ready(f)
		}
	}
	return dst
}
