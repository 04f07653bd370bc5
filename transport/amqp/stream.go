package amqp

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rabbitmq/amqp091-go"

	"github.com/ferrymq/ferry/transport/driver"
)

const (
	deletionPause = 300 * time.Millisecond
	// closePatience is how long moves may go on after Close has stopped waiting.
	// The broker would count the return of their messages as a loss.
	closePatience = 5 * time.Second
)

// A stream holds the messages of one channel: a consumer's, or one from Get.
// One goroutine, run, owns the channel and all but the first fields.
type stream struct {
	link     *link
	src      driver.Source
	listener driver.StreamListener
	inbox    driver.Inbox[*held]
	asked    atomic.Bool // Next has been called, so a worker was free
	sides    *sides
	served   bool // it is a subscription with side queues and bindings to look after

	work     context.Context // of the goroutines that move messages
	abandon  context.CancelFunc
	wake     signal
	stopped  chan struct{} // closed once intake has stopped
	done     chan struct{}
	mu       sync.Mutex
	requests requests

	ch         *channel
	tag        string // the consumer's; empty if there is none
	deliveries <-chan amqp091.Delivery
	ledger     ledger
	out        int // messages that have gone to Next and are not settled
	closing    bool
	spare      []driver.Settlement

	acks      []uint64
	answering []answering // oldest first
	lastAck   time.Time
	ackFrames int // since the last lull
	ackTimer  *time.Timer
	ackArmed  bool

	moving moving
	trial  trial
}

// requests are what other goroutines have asked of run.
type requests struct {
	settlements   []driver.Settlement
	cancel, close bool
	suspects      bool // some may be waiting
}

func (l *link) newStream(src driver.Source, listener driver.StreamListener) *stream {
	s := &stream{
		link:     l,
		src:      src,
		listener: listener,
		wake:     newSignal(),
		stopped:  make(chan struct{}),
		done:     make(chan struct{}),
		ledger:   newLedger(),
		ackTimer: stoppedTimer(),
		trial:    trial{patience: stoppedTimer()},
		moving:   moving{results: make(chan []move, 1)},
	}
	s.inbox.Listener = listener
	s.work, s.abandon = context.WithCancel(l.ctx)
	s.sides = newSides(s)
	return s
}

func (s *stream) start() error {
	l := s.link
	l.mu.Lock()
	l.streams[s] = struct{}{}
	l.mu.Unlock()
	if s.served {
		s.sides.start()
	}
	if !l.spawn(s.run) {
		return l.downError()
	}
	return nil
}

func (s *stream) Queue() string { return s.src.Queue }

func (s *stream) Next(in *driver.Inbound) bool {
	if !s.asked.Load() {
		s.asked.Store(true)
		s.wake.raise()
	}
	h, ok := s.inbox.Take()
	if ok {
		s.decode(h, in)
	}
	return ok
}

func (s *stream) decode(h *held, in *driver.Inbound) {
	s.link.codec.decode(&h.Delivery, s.src.Kind == driver.Existing, in)
	in.Redelivered = in.Redelivered || h.suspect
}

func (s *stream) request(change func(*requests)) {
	s.mu.Lock()
	change(&s.requests)
	s.mu.Unlock()
	s.wake.raise()
}

func (s *stream) Settle(settlement driver.Settlement) {
	if !isClosed(s.done) {
		s.request(func(r *requests) { r.settlements = append(r.settlements, settlement) })
	}
}

func (s *stream) Cancel(ctx context.Context) error {
	s.request(func(r *requests) { r.cancel = true })
	return s.link.wait(ctx, s.stopped)
}

func (s *stream) Close(ctx context.Context) error {
	s.request(func(r *requests) { r.cancel, r.close = true, true })
	err := s.link.wait(ctx, s.done)
	if err == nil || errors.Is(err, driver.ErrLinkDown) {
		return nil
	}
	s.sides.stopMaking()
	time.AfterFunc(closePatience, s.abandon)
	return err
}

func (s *stream) run() {
	err := s.serve()
	s.abandon()
	s.sides.stop()
	s.flushAcks()
	if s.ackFrames >= ackBurst && time.Since(s.lastAck) < ackLull {
		s.ch.syncAcks(s.src.Queue)
	}
	s.ch.close()
	s.moving.mover.Wait()
	s.sides.running.Wait()

	l := s.link
	if s.served {
		l.keeper.dismiss(&s.src)
	}
	l.mu.Lock()
	delete(l.streams, s)
	l.mu.Unlock()
	if !l.down() && !s.closing {
		s.listener.Ended(fmt.Errorf("queue %q: %w", s.src.Queue, l.classify(err)))
	}
	if !isClosed(s.stopped) {
		close(s.stopped)
	}
	close(s.done)
}

// serve runs until the stream is closed, or says why it ended.
func (s *stream) serve() error {
	for {
		var replied, sidesStopped <-chan struct{}
		if len(s.answering) > 0 {
			replied = s.answering[0].reply.confirm.Done()
		}
		if s.closing {
			if !isClosed(s.sides.done) {
				sidesStopped = s.sides.done
			}
			if replied == nil && s.moving.count == 0 && sidesStopped == nil {
				return nil
			}
			if s.link.blocked() { // what cannot be stored now is handed back
				return nil
			}
		}
		select {
		case d, ok := <-s.deliveries:
			if !ok {
				return s.whyEnded()
			}
			s.receive(&held{Delivery: d})
		case <-s.wake:
			if err := s.takeRequests(); err != nil {
				return err
			}
		case <-replied:
			if err := s.releaseAnswered(); err != nil {
				return err
			}
		case moves := <-s.moving.results:
			s.finishMoves(moves)
		case <-s.ackTimer.C:
			s.ackArmed = false
			s.flushAcks()
		case <-s.trial.patience.C:
			s.losePatience()
		case <-sidesStopped:
		case e := <-s.ch.closed:
			return closeReason(e)
		case <-s.work.Done():
			return errors.Join(s.takeRequests(), s.work.Err())
		}
		s.paceAcks()
		if err := s.trySuspect(); err != nil {
			return err
		}
		if err := s.tendMoves(); err != nil {
			return err
		}
	}
}

func (s *stream) whyEnded() error {
	if s.ch.IsClosed() {
		return closeReason(<-s.ch.closed)
	}
	// Consuming from a quorum queue that is still being deleted closes the whole socket.
	_ = s.link.sleep(s.work, deletionPause)
	return errors.New("the broker cancelled the consumer, as it does when a queue is deleted, its node fails or the consumer timeout passes")
}

func closeReason(e *amqp091.Error) error {
	if e == nil {
		return amqp091.ErrClosed
	}
	// Not e itself: a consumer timeout has the code of an invalid request.
	return fmt.Errorf("the broker closed the channel: %s", reasonOf(e))
}

func (s *stream) receive(h *held) {
	s.ledger.add(h)
	if s.src.Kind != driver.Existing && returnsOf(&h.Delivery) >= driver.SuspectAfter {
		s.enqueue(move{held: h, to: toSuspects})
	} else {
		s.offer(h)
	}
}

// offer passes h to Next, unless a suspect is to be alone.
func (s *stream) offer(h *held) {
	if s.trial.holding {
		s.trial.waiting = append(s.trial.waiting, h)
	} else {
		s.deliver(h)
	}
}

func (s *stream) deliver(h *held) {
	h.out = true
	s.out++
	s.inbox.Put(h)
}

func (s *stream) takeRequests() error {
	s.mu.Lock()
	r := s.requests
	s.requests.settlements, s.requests.suspects = s.spare[:0], false
	s.mu.Unlock()
	s.spare = r.settlements
	for _, settlement := range r.settlements {
		s.settle(settlement)
	}
	s.trial.pending = s.trial.pending || r.suspects
	first := r.close && !s.closing
	s.closing = r.close
	if r.cancel && !isClosed(s.stopped) {
		if err := s.cancelConsumer(s.tag, s.deliveries); err != nil {
			return err
		}
		s.tag, s.deliveries = "", nil
		s.stopHolding()
		close(s.stopped)
	}
	if first {
		s.sides.stop()
		s.handBackSuspect()
	}
	return nil
}

// cancelConsumer ends a consumer and receives what it had been sent.
func (s *stream) cancelConsumer(tag string, deliveries <-chan amqp091.Delivery) error {
	if tag == "" {
		return nil
	}
	s.flushAcks()
	if s.src.Subscription.NoAck {
		if err := s.awaitLull(deliveries); err != nil {
			return err
		}
	}
	if err := s.ch.Cancel(tag, false); err != nil {
		return err
	}
	s.ackFrames = 0
	for d := range deliveries {
		s.receive(&held{Delivery: d})
	}
	return nil
}

// awaitLull receives until no delivery is under way: the window is full, or
// the queue is empty. One that crossed the cancel would come back marked as
// redelivered, which at most once cannot handle.
func (s *stream) awaitLull(deliveries <-chan amqp091.Delivery) error {
	for giveUp := time.Now().Add(countPatience); len(s.ledger.open) < s.src.Prefetch && time.Now().Before(giveUp); {
		select {
		case d, ok := <-deliveries:
			if !ok {
				return nil
			}
			s.receive(&held{Delivery: d})
		case <-time.After(countPoll):
			if q, err := s.ch.inspect(s.src.Queue); err != nil || q.Messages == 0 {
				return err
			}
		}
	}
	return nil
}

func (s *stream) settle(settlement driver.Settlement) {
	h := s.ledger.open[settlement.Tag]
	if h == nil || !h.out {
		return
	}
	h.out = false
	s.out--
	if h == s.trial.suspect {
		s.trial.suspect = nil
	}
	switch {
	case settlement.Outcome == driver.Ack:
		if reply := s.link.publisher.lastReply.Load(); reply != nil && !reply.answered() && h.Headers[headerCall] != nil {
			s.answering = append(s.answering, answering{h.DeliveryTag, reply})
		} else {
			s.acks = append(s.acks, h.DeliveryTag)
		}
	case s.src.Kind == driver.Existing:
		s.reject(h, settlement.Outcome != driver.Dead)
	case settlement.Outcome == driver.Retry:
		s.enqueue(move{held: h, to: toRetries, at: time.Now().Add(settlement.Delay)})
	default:
		s.enqueue(move{held: h, to: toDead, at: time.Now(), reason: settlement.Reason})
	}
}
