package broker

import (
	"bytes"
	"encoding/json"
	"fmt"
	"strings"

	"github.com/ferrymq/ferry/messaging"
)

// The first letters of the keys of definitions.
const (
	metadataKey = "m"
	exchangeKey = "e"
	queueKey    = "q"
	bindingKey  = "b"
)

// A storedQueue is the definition of a queue.
type storedQueue struct {
	ID uint64
	messaging.Queue
}

func encodeDefinition(v any) []byte {
	encoded, _ := json.Marshal(v) // declare has checked the arguments
	return encoded
}

func decodeDefinition(encoded []byte, v any) error {
	d := json.NewDecoder(bytes.NewReader(encoded))
	d.UseNumber() // a float64 would round a large argument
	return d.Decode(v)
}

// restore rebuilds what the Store holds.
func (b *Broker) restore() error {
	store := b.opts.Store
	definitions, lanes, err := store.Load()
	if err != nil {
		return err
	}
	b.mu.Lock()
	defer b.unlock()
	b.journal.later.ring = b.commitSoon

	byID := map[uint64]*queue{}
	for _, kind := range []string{metadataKey, exchangeKey, queueKey, bindingKey} {
		for key, value := range definitions {
			if name, ok := strings.CutPrefix(key, kind); ok {
				if err := b.restoreDefinition(kind, name, value, byID); err != nil {
					b.closed = true
					b.clock.stop()
					return fmt.Errorf("the store's definition %q is damaged: %w", key, err)
				}
			}
		}
	}
	for _, state := range lanes {
		b.lastID = max(b.lastID, state.ID)
	}
	for _, q := range byID {
		q.ready.ID, q.dead.ID = b.nextID(), b.nextID()
	}
	var spilled []LaneChange
	for _, state := range lanes {
		if q := byID[state.Queue]; q != nil {
			q.restoreLane(state)
		} else { // a transient queue had spilled
			spilled = append(spilled, LaneChange{LaneInfo: state.LaneInfo, Deleted: true})
		}
	}
	if len(spilled) > 0 {
		_ = store.Commit(&Changes{Lanes: spilled}) // failing that, they go at the next start
	}
	return nil
}

func (b *Broker) restoreDefinition(kind, name string, value []byte, byID map[uint64]*queue) error {
	switch kind {
	case metadataKey:
		b.metadata[name] = string(value)
	case exchangeKey:
		var spec messaging.Exchange
		if err := decodeDefinition(value, &spec); err != nil {
			return err
		}
		x, err := newExchange(spec)
		b.exchanges[spec.Name] = x
		return err
	case queueKey:
		var stored storedQueue
		if err := decodeDefinition(value, &stored); err != nil {
			return err
		}
		limits, err := limitsOf(stored.Queue)
		b.lastID = max(b.lastID, stored.ID)
		byID[stored.ID] = b.addQueue(stored.ID, stored.Queue, limits)
		return err
	case bindingKey:
		var spec bindingSpec
		if err := decodeDefinition(value, &spec); err != nil {
			return err
		}
		_, err := b.addBinding(spec)
		return err
	}
	return nil
}

func (q *queue) restoreLane(state LaneState) {
	var l *lane
	switch state.Kind {
	case ReadyLane:
		l = q.ready
		q.wake()
	case DeadLane:
		l = q.dead
	case RetryLane:
		l = q.retryLane(state.Delay)
		q.b.clock.set(&l.alarm, now())
	}
	l.LaneInfo, l.next, l.marks, l.len = state.LaneInfo, state.Next, state.Marks, int(state.Next)
	for _, r := range state.Removed {
		l.len -= int(r.End - r.Start)
	}
}
