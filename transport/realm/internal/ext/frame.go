// Package ext is the wire format of Ferry's binary extension of the realm
// protocol, and the connection that carries it. The driver and the server both
// use it. docs/realm-extension.md is the specification.
package ext

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/ferrymq/ferry/internal/record"
)

// Subprotocol names the extension, and its version, in the WebSocket handshake.
const Subprotocol = "ferry.v1"

// The limits of the wire format.
const (
	// MaxMessageSize bounds a WebSocket message. A frame may span several.
	MaxMessageSize = 256 << 10
	// MaxFrameSize bounds a frame's ID and body together.
	MaxFrameSize = record.MaxSize + BatchSize + 1<<10
	// BatchSize is the size at which a sender adds no more records to a frame.
	BatchSize = 128 << 10
	// MaxRecords bounds the records of a Publish frame.
	MaxRecords = 1024
	// MaxList bounds the entries of a list in a frame's body.
	MaxList = 1 << 15
	// MaxPrefetch bounds a Source's Prefetch.
	MaxPrefetch = 1<<16 - 1
)

// ErrProtocol reports a peer that broke the wire format. It ends the connection.
var ErrProtocol = errors.New("protocol violation")

// A Type says what a frame is.
type Type uint8

// The frames that have no answer, or are the handshake. Their ID is 0 unless
// it names a handle: the ID of the request that made a stream, claim or watch.
const (
	TypePing     Type = iota + 1 // either way
	TypeGreeting                 // the server's first
	TypeHello                    // the client's first: Hello
	TypeWelcome                  // Welcome
	TypeClosing                  // the sender's last: Error
	TypeTaken                    // Number: bytes of the publish window that are free again
	TypeBlocked                  // Text: why publishes must wait, or ""
	TypeWarning                  // Error: trouble that no answer reports
	TypeDeliver                  // to a stream: deliveries
	TypeSettle                   // to a stream: Settle
	TypeCredit                   // to a stream: Number of replies taken, or 0 when its consumer is first free
	TypeEnded                    // to a stream: Error
	TypePresence                 // to a watch: Number, 1 for online
)

// The requests, whose ID the client chooses, with their bodies and results.
const (
	TypePublish     Type = iota + 32 // flags and records; with ID 0 it has no answer
	TypeFlush                        //
	TypeDeclare                      // Queues; Text, the generated name
	TypeConsume                      // Source; Text, the queue
	TypeCancel                       // Number, the handle
	TypeRelease                      // Number, the handle
	TypeRemove                       // Text, the queue
	TypeClaim                        // Name
	TypeWatch                        // Name
	TypeInspect                      // Text; QueueInfo
	TypeGet                          // Text; Number, the messages that remain
	TypeDeadLetters                  // Selection
	TypeReplay                       // Selection; Tally
	TypeDiscard                      // Selection; Tally
	TypePurge                        // Text; Number
	TypeDeleteQueue                  // Text
	TypeGoodbye                      //
)

// The answers, which have their request's ID.
const (
	TypeResult  Type = iota + 64 // the request's result
	TypeFailure                  // Error
	TypeRefused                  // Refusals: the other records of the Publish are confirmed
	TypeLetter                   // Letter, ahead of the Result of DeadLetters
)

// A Frame is one operation. A received Body is valid only until the handler
// that got it returns.
type Frame struct {
	Type Type
	ID   uint64
	Body []byte
	Size int // of the whole frame on the wire
}

const headerSize = 5 // the type, and the size of what follows

// Begin starts a frame at the end of dst. Append its body, then call End.
func Begin(dst []byte, t Type, id uint64) []byte {
	return binary.AppendUvarint(append(dst, byte(t), 0, 0, 0, 0), id)
}

// End completes the frame that begins at dst[start].
func End(dst []byte, start int) []byte {
	binary.LittleEndian.PutUint32(dst[start+1:], uint32(len(dst)-start-headerSize))
	return dst
}

// Append adds a whole frame to dst. body may be nil.
func Append(dst []byte, t Type, id uint64, body Body) []byte {
	start := len(dst)
	dst = Begin(dst, t, id)
	if body != nil {
		c := coder{writing: true, b: dst}
		body.code(&c)
		dst = c.b
	}
	return End(dst, start)
}

// Split returns the first frame in b, or one of Size 0 if b holds only a part.
// A frame over limit is an error as soon as its header is in.
func Split(b []byte, limit int) (Frame, error) {
	if len(b) < headerSize {
		return Frame{}, nil
	}
	size := binary.LittleEndian.Uint32(b[1:])
	if int64(size) > int64(limit) {
		return Frame{}, fmt.Errorf("%w: a frame of %d bytes is over the limit of %d", ErrProtocol, size, limit)
	}
	n := headerSize + int(size)
	if len(b) < n {
		return Frame{}, nil
	}
	id, idSize := binary.Uvarint(b[headerSize:n])
	f := Frame{Type: Type(b[0]), ID: id, Size: n}
	if idSize <= 0 {
		return Frame{}, f.malformed()
	}
	f.Body = b[headerSize+idSize : n : n]
	return f, nil
}

// Decode reads the frame's body, all of it, into body, which may be nil.
func (f Frame) Decode(body Body) error {
	if body == nil {
		return f.finish(&coder{b: f.Body})
	}
	c := coder{b: f.Body}
	body.code(&c)
	return f.finish(&c)
}

func (f Frame) finish(c *coder) error {
	if c.failed || len(c.b) > 0 {
		return f.malformed()
	}
	return nil
}

func (f Frame) malformed() error {
	return fmt.Errorf("%w: a frame of type %d is malformed", ErrProtocol, f.Type)
}

// Unexpected is the error for a frame that has no place where it came.
func (f Frame) Unexpected() error {
	return fmt.Errorf("%w: unexpected frame of type %d with ID %d", ErrProtocol, f.Type, f.ID)
}
