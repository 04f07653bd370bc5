package ext

import (
	"math"
	"time"

	"github.com/ferrymq/ferry/internal/record"
	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
)

// A Number is a body of one number.
type Number uint64

func (n *Number) code(c *coder) { number(c, n, math.MaxUint64) }

// A Tally counts the dead letters that a Replay or Discard took.
type Tally struct {
	Count int
	Err   Error // why it stopped short; with no text, it did not
}

func (t *Tally) code(c *coder) {
	number(c, &t.Count, math.MaxInt)
	t.Err.code(c)
}

// A Text is a body of one text.
type Text string

func (t *Text) code(c *coder) { c.text((*string)(t)) }

// A Hello asks to be admitted.
type Hello struct {
	Token, Realm, Role, Key string
	// Connector is a secret that the links of one connection share. A link
	// that brings it ends the one before, and so frees its names.
	Connector string
	Name      string        // labels the connection in the server's log
	Heartbeat time.Duration // 0 leaves it to the server
}

func (h *Hello) code(c *coder) {
	for _, s := range [...]*string{&h.Token, &h.Realm, &h.Role, &h.Key, &h.Connector, &h.Name} {
		c.text(s)
	}
	c.duration(&h.Heartbeat)
}

// A Welcome admits a client.
type Welcome struct {
	Realm, Role string
	Heartbeat   time.Duration
	// Window is how many bytes of Publish frames may be sent, and not yet
	// Taken, before the client starts no more.
	Window      int
	MaxBodySize int
	// MayPublish is false where the role may only answer calls.
	MayPublish bool
}

func (w *Welcome) code(c *coder) {
	c.text(&w.Realm)
	c.text(&w.Role)
	c.duration(&w.Heartbeat)
	c.count(&w.Window)
	c.count(&w.MaxBodySize)
	c.flags(&w.MayPublish)
}

// A Source asks for a stream. Its fields are those of driver.Source.
type Source struct {
	Kind                 driver.Kind
	Queue, Pattern, From string
	Consumer             string // the name, if any, under which tyo-mq producers hear of it
	Prefetch             int
	Volatile             bool // a Temporary queue need not survive a restart
}

func (s *Source) code(c *coder) {
	number(c, &s.Kind, uint64(driver.Replies))
	c.text(&s.Queue)
	c.text(&s.Pattern)
	c.text(&s.From)
	c.text(&s.Consumer)
	c.count(&s.Prefetch)
	c.flags(&s.Volatile)
}

// Credited reports whether Credit, not Settle, makes room in the stream.
func (s *Source) Credited() bool { return s.Kind == driver.Replies }

// A Name is a producer's or a consumer's.
type Name struct {
	Role messaging.Role
	Name string
}

func (n *Name) code(c *coder) {
	number(c, &n.Role, math.MaxUint8)
	c.text(&n.Name)
}

// A Selection picks among a queue's dead letters: to list them by Limit, and
// to replay or discard them by IDs. Zero picks all.
type Selection struct {
	Queue string
	Limit int
	IDs   []string
}

func (s *Selection) code(c *coder) {
	c.text(&s.Queue)
	c.count(&s.Limit)
	list(c, &s.IDs, MaxList, c.text)
}

// A QueueInfo is the result of Inspect.
type QueueInfo messaging.QueueInfo

func (q *QueueInfo) code(c *coder) {
	c.count(&q.Messages)
	c.count(&q.Consumers)
	c.count(&q.DeadLetters)
}

// A Letter is one dead letter. A received Record has yet to be checked.
type Letter struct {
	Attempts int
	At       int64 // Unix nanoseconds
	Reason   string
	Record   record.Record
}

func (l *Letter) code(c *coder) {
	c.count(&l.Attempts)
	number(c, &l.At, math.MaxUint64)
	c.text(&l.Reason)
	c.text((*string)(&l.Record))
}

// Refusals are the records of a Publish that were not confirmed.
type Refusals []Refusal

// A Refusal is the failure of the record at Index in its frame.
type Refusal struct {
	Index int
	Err   Error
}

func (r *Refusals) code(c *coder) {
	list(c, (*[]Refusal)(r), MaxRecords, func(r *Refusal) {
		number(c, &r.Index, MaxRecords-1)
		r.Err.code(c)
	})
}
