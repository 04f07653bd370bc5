package broker

import (
	"time"

	"github.com/ferrymq/ferry/internal/record"
)

// A Store keeps one Broker's durable state: opaque definitions, and lanes. A
// lane is a log of entries, numbered from 0 with no gaps, from which any may
// be removed. Read may be called during Commit; calls to Commit do not overlap.
type Store interface {
	// Load returns all but the entries.
	Load() (definitions map[string][]byte, lanes []LaneState, err error)
	// Read returns some of a lane's entries, in order, beginning with the
	// first at or after from that is not removed. It returns none if there is
	// none.
	Read(lane, from uint64) ([]Entry, error)
	// Commit makes all of c durable, or none of it.
	Commit(c *Changes) error
}

// An Entry is a message in a lane.
type Entry struct {
	Record record.Record
	Seq    uint64
	// At is in Unix nanoseconds: when a ready message expires (0 is never),
	// when a retry is due, or when a dead letter died.
	At      int64
	Attempt uint32
	Mark
	Detail *Detail // nil for most
}

// A Mark is an entry's history of coming back unsettled in this attempt.
type Mark struct {
	Redelivered bool
	Losses      uint8 // times that its consumer was lost
	Strikes     uint8 // times that it was lost while delivered alone
}

// A Detail is what few entries have.
type Detail struct {
	Reason string // a dead letter's
	native any    // Message.Native, which is never stored
	passed []*queue
}

// A LaneKind says what a lane holds.
type LaneKind uint8

// The kinds of lane. A queue has one for ready messages, one for dead letters,
// and one for each delay for which retries are waiting.
const (
	ReadyLane LaneKind = iota
	DeadLane
	RetryLane
)

// A LaneInfo identifies a lane.
type LaneInfo struct {
	ID    uint64
	Queue uint64
	Kind  LaneKind
	Delay time.Duration // of a RetryLane
}

// A LaneState is a lane as Load finds it.
type LaneState struct {
	LaneInfo
	Next    uint64 // the number of the next entry
	Removed Ranges
	Marks   map[uint64]Mark
}

// Changes are the contents of one commit.
type Changes struct {
	Definitions map[string][]byte // nil deletes
	Lanes       []LaneChange
}

// A LaneChange creates, updates or deletes a lane.
type LaneChange struct {
	LaneInfo
	Deleted  bool
	Appended []Entry // their Marks are zero
	// Removed and Moved both remove entries; numbers not yet appended are
	// ignored. A moved entry lives on in another lane of this commit.
	Removed, Moved Ranges
	Marks          map[uint64]Mark
}
