package broker

import (
	"errors"
	"fmt"

	"github.com/ferrymq/ferry/messaging"
)

// Inspect counts a queue's messages, consumers and dead letters.
func (s *Session) Inspect(name string) (messaging.QueueInfo, error) {
	q, err := s.lockQueue(name)
	if err != nil {
		return messaging.QueueInfo{}, err
	}
	defer s.b.unlock()
	if at := q.ready.alarm.at; at != 0 && at <= now() {
		q.dispatch()
	}
	return messaging.QueueInfo{Messages: q.length(), Consumers: len(q.consumers), DeadLetters: q.dead.len}, nil
}

// Get takes one message, or fails with messaging.ErrEmpty. The caller settles
// it through the Stream, and closes that.
func (s *Session) Get(name string) (Delivery, *Stream, error) {
	q, err := s.lockQueue(name)
	if err != nil {
		return Delivery{}, nil, err
	}
	defer s.b.unlock()
	q.renew()
	q.wake()
	for q.dropFront() {
		// Each call discards one that has expired.
	}
	if q.failure != nil {
		return Delivery{}, nil, q.failure
	}
	if q.front() == nil {
		return Delivery{}, nil, fmt.Errorf("%w: %q", messaging.ErrEmpty, name)
	}
	st := s.openStream(q, Source{Queue: name})
	d := st.hold(q.take())
	d.Remaining = q.length()
	return d, st, nil
}

// Purge deletes a queue's ready messages and counts them.
func (s *Session) Purge(name string) (int, error) {
	q, err := s.lockQueue(name)
	if err != nil {
		return 0, err
	}
	defer s.b.unlock()
	count := q.length()
	for i := range q.returned {
		q.ready.remove(&q.returned[i], gone)
	}
	q.returned = nil
	q.ready.purge()
	q.wake()
	return count, nil
}

// Unbind removes a binding, if it exists.
func (s *Session) Unbind(binding messaging.Binding) error {
	if err := s.lock(); err != nil {
		return err
	}
	defer s.b.unlock()
	if wanted, err := s.b.resolve(bindingSpec{Binding: binding}); err == nil {
		if bound := wanted.destination()[wanted.key]; bound != nil {
			s.b.unbind(bound)
		}
	}
	return nil
}

// DeleteQueue deletes a queue, if it exists, with all that belongs to it, and
// ends its streams.
func (s *Session) DeleteQueue(name string) error { return s.deleteQueue(name, true) }

// Remove is DeleteQueue, but leaves a queue that has a consumer.
func (s *Session) Remove(name string) error { return s.deleteQueue(name, false) }

func (s *Session) deleteQueue(name string, evenInUse bool) error {
	q, err := s.lockQueue(name)
	if errors.Is(err, messaging.ErrNotFound) {
		return nil
	} else if err != nil {
		return err
	}
	defer s.b.unlock()
	if evenInUse || len(q.consumers) == 0 {
		q.delete()
	}
	return nil
}

// DeleteExchange deletes an exchange, if it exists, with its bindings.
func (s *Session) DeleteExchange(name string) error {
	if err := checkUnreserved("exchange", name); err != nil {
		return err
	}
	if err := s.lock(); err != nil {
		return err
	}
	defer s.b.unlock()
	if x := s.b.exchanges[name]; x != nil {
		s.b.deleteExchange(x)
	}
	return nil
}
