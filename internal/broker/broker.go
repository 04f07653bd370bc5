// Package broker is the engine under the memory driver and the realm server:
// queues, routing, retries, dead letters, names and presence.
//
// A client's [Session] is close to a driver.Link. The engine trusts its
// caller to check names, patterns and rights, but is safe on any input.
//
// One lock guards a Broker. Listeners and hooks run under it, so they must
// neither block nor call the Broker. Changes take effect in memory at once,
// and a Broker with a [Store] writes them behind, in order and in groups:
// [Broker.Sync] and a publish's completion wait for that. No goroutine runs
// while there is nothing to write.
package broker

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"sync"

	"github.com/ferrymq/ferry/internal/record"
	"github.com/ferrymq/ferry/messaging"
)

// Options configure a Broker. The zero value keeps everything in memory.
type Options struct {
	// Store keeps durable queues, exchanges, bindings and metadata.
	Store Store

	// MaxQueueBytes bounds each queue in memory, with its retries and dead
	// letters, and MaxMemoryBytes all of them together. Past either, a queue
	// spills into the Store or, if there is none, refuses a publish with
	// messaging.ErrUnconfirmed. Zero is 64 MiB and 1 GiB.
	MaxQueueBytes, MaxMemoryBytes int
	// MaxQueues bounds the number of queues, and of topic bindings. Zero is
	// no limit.
	MaxQueues int
	// PrefetchBytes stops delivery to a stream that holds this much
	// unsettled, whatever its prefetch. Once a session holds four times as much,
	// its streams get one message at a time. Zero is 64 MiB.
	PrefetchBytes int

	// Route hears every Topic message. It calls add to give further queues a
	// copy, and reports whether it delivered the message in some other way.
	Route func(r record.Record, add func(queue string)) (delivered bool)
	// OnDeadLetter hears each dead letter, and each message that an Existing
	// stream rejects.
	OnDeadLetter func(queue string, d DeadLetter)
}

// ErrClosed ends the sessions of a closed Broker.
var ErrClosed = fmt.Errorf("the broker is %w", messaging.ErrClosed)

// A Broker is one realm. It is safe for concurrent use.
type Broker struct {
	opts Options

	mu        sync.Mutex
	closed    bool
	queues    map[string]*queue
	exchanges map[string]*exchange
	sessions  map[*Session]struct{}
	byToken   map[string]*Session
	names     map[nameKey]*presence
	metadata  map[string]string
	router    router
	clock     clock
	journal   journal
	lastID    uint64 // of a queue or a lane
	cached    int    // bytes of stored messages that are also in memory
	unstored  int    // bytes of messages in queues that are not stored
	paused    string // Block's reason
	blocked   string // what sessions were last told
	stats     Stats
	woken     []*queue // queues to dispatch before the lock is released
	onChange  []func() // called once, when the lock is next released
}

// New returns a Broker with what opts.Store holds.
func New(opts Options) (*Broker, error) {
	opts.MaxQueueBytes = cmp.Or(opts.MaxQueueBytes, 64<<20)
	opts.MaxMemoryBytes = cmp.Or(opts.MaxMemoryBytes, 1<<30)
	opts.MaxQueues = cmp.Or(opts.MaxQueues, math.MaxInt)
	opts.PrefetchBytes = cmp.Or(opts.PrefetchBytes, 64<<20)
	b := &Broker{
		opts:      opts,
		queues:    map[string]*queue{},
		exchanges: predeclaredExchanges(),
		sessions:  map[*Session]struct{}{},
		byToken:   map[string]*Session{},
		names:     map[nameKey]*presence{},
		metadata:  map[string]string{},
	}
	b.clock.onTimer = b.ringAlarms
	b.router.init(b)
	if opts.Store != nil {
		if err := b.restore(); err != nil {
			return nil, err
		}
	}
	return b, nil
}

// unlock delivers what the locked section made deliverable, and releases the
// lock. Putting that off until now keeps dispatch from re-entering itself.
func (b *Broker) unlock() {
	for i := 0; i < len(b.woken); i++ {
		q := b.woken[i]
		b.woken[i], q.woken = nil, false
		q.dispatch()
	}
	b.woken = b.woken[:0]
	for _, f := range b.onChange {
		f()
	}
	b.onChange = nil
	b.mu.Unlock()
}

// Close ends every session cleanly, stops the timers and writes what is left.
// It does not close the Store.
func (b *Broker) Close() error {
	b.mu.Lock()
	b.closed = true
	for s := range b.sessions {
		s.end(ErrClosed, false)
	}
	b.clock.stop()
	b.unlock()
	return b.closeJournal()
}

// Block refuses publishes with messaging.ErrBlocked and tells the sessions
// why, until it is called with "".
func (b *Broker) Block(reason string) {
	b.mu.Lock()
	defer b.unlock()
	b.paused = reason
	b.updateBlocked()
}

func (b *Broker) updateBlocked() {
	reason := b.paused
	if err := b.journal.failure; err != nil {
		reason = "the broker cannot write to its store: " + err.Error()
	}
	changed := (reason == "") != (b.blocked == "")
	b.blocked = reason
	if changed {
		for s := range b.sessions {
			s.listener.Blocked(reason)
		}
	}
}

// SetMetadata keeps a value for the Broker's owner, in the Store if there is
// one. An empty value deletes the key. A key has at most 16 KiB.
func (b *Broker) SetMetadata(key, value string) {
	b.mu.Lock()
	defer b.unlock()
	switch value {
	case b.metadata[key]:
	case "":
		delete(b.metadata, key)
		b.forget(metadataKey + key)
	default:
		b.metadata[key] = value
		b.define(metadataKey+key, []byte(value))
	}
}

// Metadata returns the metadata whose keys begin with prefix.
func (b *Broker) Metadata(prefix string) map[string]string {
	b.mu.Lock()
	defer b.mu.Unlock()
	found := maps.Clone(b.metadata)
	maps.DeleteFunc(found, func(key, _ string) bool { return !strings.HasPrefix(key, prefix) })
	return found
}

// Stats are a Broker's counters since New, and its present size.
type Stats struct {
	Published, Delivered, Acked, Retried, DeadLettered, Expired uint64
	Refused                                                     uint64 // publishes that failed at once
	Commits                                                     uint64

	Sessions, Queues, Subscriptions, Consumers int
	Ready, Unsettled, Waiting, DeadLetters     int    // messages
	Blocked                                    string // why publishes are refused, if they are
}

// Stats takes time in proportion to the number of queues.
func (b *Broker) Stats() Stats {
	b.mu.Lock()
	defer b.mu.Unlock()
	s := b.stats
	s.Sessions, s.Queues, s.Subscriptions, s.Blocked = len(b.sessions), len(b.queues), b.router.subscriptions, b.blocked
	for _, q := range b.queues {
		status := q.status()
		s.Consumers += status.Consumers
		s.Ready += status.Ready
		s.Unsettled += status.Unsettled
		s.Waiting += status.Waiting
		s.DeadLetters += status.DeadLetters
	}
	return s
}

// A QueueStatus is a queue's state at one moment.
type QueueStatus struct {
	Name        string
	Durable     bool
	Ready       int
	Unsettled   int // with a consumer
	Waiting     int // for a retry
	DeadLetters int
	Consumers   int
}

// Queues lists the queues by name.
func (b *Broker) Queues() []QueueStatus {
	b.mu.Lock()
	list := make([]QueueStatus, 0, len(b.queues))
	for _, q := range b.queues {
		list = append(list, q.status())
	}
	b.mu.Unlock()
	slices.SortFunc(list, func(x, y QueueStatus) int { return cmp.Compare(x.Name, y.Name) })
	return list
}

// Queue returns one queue's state, if it exists.
func (b *Broker) Queue(name string) (QueueStatus, bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if q := b.queues[name]; q != nil {
		return q.status(), true
	}
	return QueueStatus{}, false
}

// IsReplyQueue reports whether a Replies stream made this queue.
func (b *Broker) IsReplyQueue(name string) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	q := b.queues[name]
	return q != nil && q.forReplies
}

// OnChange calls f once, under the lock, after the next call or timer that may
// have changed the Broker.
func (b *Broker) OnChange(f func()) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.onChange = append(b.onChange, f)
}

func (b *Broker) nextID() uint64 {
	b.lastID++
	return b.lastID
}
