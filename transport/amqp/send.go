package amqp

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
)

func (l *link) Send(ctx context.Context, b *driver.Batch) error {
	errs := l.ship(ctx, b.Mode, len(b.Messages), func(i int, p *parcel) error {
		return l.codec.encode(b, &b.Messages[i], p)
	})
	switch len(errs) {
	case 0:
		return nil
	case 1:
		return errs[0]
	}
	return &messaging.BatchError{Errs: errs}
}

// sendParcels publishes with confirms, and returns an error or nil for each.
func (l *link) sendParcels(ctx context.Context, parcels ...parcel) []error {
	errs := l.ship(ctx, driver.Confirm, len(parcels), func(i int, p *parcel) error {
		*p = parcels[i]
		return p.checkSize(l.codec.frameSize)
	})
	if errs == nil {
		errs = make([]error, len(parcels))
	}
	return errs
}

// A shipment is the messages of one call on their way out, in order.
type shipment struct {
	link    *link
	mode    driver.Mode
	flights []flight
	errs    []error // nil while all is well

	lane   *lane // of the flights from landed on
	landed int
	absent map[string]error // the exchanges found missing
}

// A packer fills in the parcel of a shipment's message, as often as it is asked.
type packer func(i int, p *parcel) error

// ship publishes n messages. It returns nil, or an error or nil for each.
func (l *link) ship(ctx context.Context, mode driver.Mode, n int, pack packer) []error {
	s := shipment{link: l, mode: mode, flights: make([]flight, n)}
	var p parcel
	for i := range n {
		err := ctx.Err()
		if err == nil {
			err = pack(i, &p)
		}
		if err == nil {
			err = s.launch(ctx, i, &p, pack)
		}
		s.record(i, err)
	}
	s.land(ctx, n, pack)
	return s.errs
}

func (s *shipment) record(i int, err error) {
	if err == nil {
		return
	}
	if a := s.link.alarm.Load(); a != nil && (errors.Is(err, context.DeadlineExceeded) || errors.Is(err, context.Canceled)) {
		err = fmt.Errorf("%w (%s): %w", messaging.ErrBlocked, a.reason, err)
	}
	if s.errs == nil {
		s.errs = make([]error, len(s.flights))
	}
	s.errs[i] = err
}

// launch sends message i. Channels keep no order between them, so what went
// before on another must land first.
func (s *shipment) launch(ctx context.Context, i int, p *parcel, pack packer) error {
	pub := s.link.publisher
	if p.ReplyTo == directReplyTo || strings.HasPrefix(p.ReplyTo, directReplyTo+"#") {
		s.land(ctx, i, pack)
		return s.link.sendDirectCall(ctx, p)
	}
	if pub.proven(p) {
		ln, err := pub.sharedLane(ctx, p.exchange)
		if err != nil {
			return err
		}
		if ln != s.lane {
			s.land(ctx, i, pack)
			s.lane = ln
		}
		if err := ln.publish(ctx, p, s.mode, &s.flights[i]); !errors.Is(err, errLaneClosed) {
			return err
		}
	}
	s.land(ctx, i, pack)
	if s.mode == driver.Confirm {
		return s.trial(ctx, p)
	}
	return s.trialUnconfirmed(ctx, p)
}

func (s *shipment) trial(ctx context.Context, p *parcel) error {
	if err := s.absent[p.exchange]; err != nil {
		return err
	}
	err := s.link.publisher.trial(ctx, p)
	if errors.Is(err, messaging.ErrNotFound) {
		if s.absent == nil {
			s.absent = map[string]error{}
		}
		s.absent[p.exchange] = err
	}
	return err
}

// trialUnconfirmed is trial for a publisher that asked for no answer, and so
// gets none about routing.
func (s *shipment) trialUnconfirmed(ctx context.Context, p *parcel) error {
	pub := s.link.publisher
	if ln := pub.slotFor(p.exchange).lane.Load(); ln != nil {
		for _, f := range ln.unawaited() {
			if err := s.link.wait(ctx, f.confirm.Done()); err != nil {
				return err
			}
		}
	}
	err := s.trial(ctx, p)
	if errors.Is(err, errNacked) || errors.Is(err, messaging.ErrNoRoute) {
		s.link.warn("a reply, or a message published with NoConfirm, was lost", err)
		return nil
	}
	return err
}

// land waits for the confirms of the messages before end. Those whose fate
// another message has obscured go again, alone.
func (s *shipment) land(ctx context.Context, end int, pack packer) {
	if s.mode != driver.Confirm {
		return
	}
	for ; s.landed < end; s.landed++ {
		f := &s.flights[s.landed]
		if f.confirm == nil {
			continue
		}
		err := f.outcome(ctx)
		if errors.Is(err, errCutOff) || errors.Is(err, errMistakable) {
			err = s.resend(ctx, f, err, pack)
		}
		s.record(s.landed, err)
	}
}

func (s *shipment) resend(ctx context.Context, f *flight, first error, pack packer) error {
	var p parcel
	err := pack(s.landed, &p)
	if err == nil {
		err = s.trial(ctx, &p)
	}
	// The first copy may have arrived, unless it met the refusal that the
	// second did, or was the last on a channel that a refusal closed.
	switch {
	case err == nil, errors.Is(err, messaging.ErrUnconfirmed), errors.Is(first, errCutOff) && f.wasLast():
		return err
	case errors.Is(err, messaging.ErrInvalid), errors.Is(err, messaging.ErrUnauthorized):
		return err
	case errors.Is(err, messaging.ErrNoRoute) && errors.Is(first, errMistakable):
		return err
	case errors.Is(err, messaging.ErrNoRoute):
		return fmt.Errorf("%w: %w, and then: %s", messaging.ErrUnconfirmed, first, err.Error())
	}
	return unconfirmed(err)
}
