package broker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/ferrymq/ferry/internal/record"
	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
)

// A DeadLetter is a message that was dropped or used up its attempts.
type DeadLetter struct {
	Record   record.Record
	Native   any
	Reason   string
	Attempts int
	At       time.Time
}

// Decode returns d as applications see it, but for its Native.
func (d DeadLetter) Decode() messaging.DeadLetter {
	var in driver.Inbound
	d.Record.Decode(&in)
	return messaging.DeadLetter{Message: in.Message, From: in.From, Reason: d.Reason, Attempts: d.Attempts, At: d.At}
}

func (e *Entry) deadLetter() DeadLetter {
	d := DeadLetter{Record: e.Record, Native: e.native(), Attempts: int(e.Attempt), At: time.Unix(0, e.At)}
	if e.Detail != nil {
		d.Reason = e.Detail.Reason
	}
	return d
}

// die counts and announces a death, and returns the dead letter's entry.
func (q *queue) die(e Entry, reason string) Entry {
	e.At, e.Mark, e.Detail = now(), Mark{}, &Detail{Reason: reason, native: e.native()}
	q.b.stats.DeadLettered++
	if hook := q.b.opts.OnDeadLetter; hook != nil {
		hook(q.spec.Name, e.deadLetter())
	}
	return e
}

// bury keeps a message that was taken among the queue's dead letters.
func (q *queue) bury(e Entry, reason string) {
	q.ready.remove(&e, moved)
	q.dead.push(q.die(e, reason))
}

func (e *Entry) deadLettered() bool { return e.Detail != nil && e.Detail.passed != nil }

// discard sends a message that was taken to the queue's dead-letter exchange,
// if it has one. Unless a consumer rejected it, it does not enter a queue that
// it has passed through in this way, which would be an endless cycle.
func (q *queue) discard(e Entry, rejected bool) {
	if !q.limits.deadLetters {
		q.ready.remove(&e, gone)
		return
	}
	q.ready.remove(&e, moved)
	passed := []*queue{}
	if !rejected {
		if passed = append(passed, q); e.Detail != nil {
			passed = append(passed, e.Detail.passed...)
		}
	}
	forwarded := Entry{Record: e.Record.Edit(q.readdress), Attempt: 1, Detail: &Detail{native: e.native(), passed: passed}}
	targets, _ := q.b.router.route(&forwarded, false) // as on RabbitMQ, one with no route is dropped
	for _, target := range targets {
		if !slices.Contains(passed, target) {
			_ = target.admit(forwarded) // and so is one that a full queue refuses
		}
	}
}

func (q *queue) readdress(m *driver.Outbound) {
	key := cmp.Or(m.RoutingKey, m.Queue, swapSeparators(m.Topic))
	if q.limits.rekey {
		key = q.limits.deadKey
	}
	m.Topic, m.Queue, m.Exchange, m.RoutingKey = "", "", q.limits.deadExchange, key
	if m.Exchange == "" {
		m.Queue, m.RoutingKey = cmp.Or(key, q.spec.Name), ""
	}
	m.TTL, m.Expires = 0, time.Time{}
}

// swapSeparators gives the routing key that a topic has on RabbitMQ.
func swapSeparators(topic string) string {
	key := []byte(topic)
	for i, c := range key {
		if c == '/' || c == '.' {
			key[i] = '/' + '.' - c
		}
	}
	return string(key)
}

// scanDead goes through the dead letters that a queue has now, a page at a
// time. It calls visit under the lock and then pause without it, until either
// fails.
func (s *Session) scanDead(ctx context.Context, name string, visit func(q *queue, page []Entry) error, pause func() error) error {
	q, err := s.lockQueue(name)
	if err != nil {
		return err
	}
	b := s.b
	defer b.unlock()
	for from, end := uint64(0), q.dead.next; from < end; {
		if q.deleted {
			return noQueue(name)
		}
		page, err := q.dead.read(from)
		if page = slices.DeleteFunc(page, func(e Entry) bool { return e.Seq >= end }); len(page) == 0 {
			return err
		}
		if from = page[len(page)-1].Seq + 1; !q.stored {
			from = end
		}
		if err := visit(q, page); err != nil {
			return err
		}
		b.unlock()
		err = pause()
		b.mu.Lock()
		if err := cmp.Or(err, ctx.Err(), s.usable()); err != nil {
			return err
		}
	}
	return nil
}

// ScanDeadLetters calls f, with no lock held, with up to limit of a queue's
// dead letters, or all if limit is 0: a page at a time, oldest first. It stops
// at f's first error. f must not keep the slice.
func (s *Session) ScanDeadLetters(ctx context.Context, name string, limit int, f func([]DeadLetter) error) error {
	var list []DeadLetter
	count, enough := 0, errors.New("enough")
	err := s.scanDead(ctx, name, func(_ *queue, page []Entry) error {
		for list = list[:0]; len(list) < len(page) && (limit <= 0 || count < limit); count++ {
			list = append(list, page[len(list)].deadLetter())
		}
		return nil
	}, func() error {
		if err := f(list); err != nil || count != limit {
			return err
		}
		return enough
	})
	if errors.Is(err, enough) {
		return nil
	}
	return err
}

// DeadLetters returns what ScanDeadLetters finds.
func (s *Session) DeadLetters(name string, limit int) (list []DeadLetter, err error) {
	err = s.ScanDeadLetters(context.Background(), name, limit, func(page []DeadLetter) error {
		list = append(list, page...)
		return nil
	})
	return list, err
}

// Replay puts the dead letters with these IDs, or all if there are none, back
// on their queue as first attempts, and counts them. It stops at MaxLength.
func (s *Session) Replay(ctx context.Context, name string, ids ...string) (int, error) {
	return s.removeDead(ctx, name, ids, moved)
}

// Discard deletes dead letters, chosen as Replay chooses them.
func (s *Session) Discard(ctx context.Context, name string, ids ...string) (int, error) {
	return s.removeDead(ctx, name, ids, gone)
}

func (s *Session) removeDead(ctx context.Context, name string, ids []string, why fate) (count int, err error) {
	chosen := make(map[string]bool, len(ids))
	for _, id := range ids {
		chosen[id] = true
	}
	err = s.scanDead(ctx, name, func(q *queue, page []Entry) error {
		if j := &s.b.journal; why == moved && j.failure != nil {
			return fmt.Errorf("%w: %s", messaging.ErrBlocked, s.b.blocked)
		}
		l := q.dead
		l.window = fifo{} // in memory, the page is the whole lane
		var full error
		for _, e := range page {
			wanted := len(ids) == 0 || chosen[e.Record.ID()]
			if wanted && why == moved && full == nil {
				full = q.checkLength()
			}
			if !wanted || full != nil {
				if !q.stored {
					l.window.push(e)
				}
				continue
			}
			count++
			l.len--
			if l.remove(&e, why); q.stored {
				l.skip.Add(Range{e.Seq, e.Seq + 1})
			}
			if why == moved {
				q.enqueue(Entry{Record: e.Record.WithoutExpiry(), Attempt: 1, Detail: nativeDetail(e.native())})
			}
		}
		return full
	}, func() error {
		s.b.mu.Lock()
		defer s.b.unlock()
		return s.b.awaitRoom(ctx)
	})
	return count, err
}

func nativeDetail(native any) *Detail {
	if native == nil {
		return nil
	}
	return &Detail{native: native}
}
