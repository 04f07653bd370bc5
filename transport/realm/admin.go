package realm

import (
	"context"
	"fmt"
	"slices"

	"github.com/ferrymq/ferry/messaging"
	"github.com/ferrymq/ferry/transport/driver"
	"github.com/ferrymq/ferry/transport/realm/internal/ext"
)

var _ driver.Admin = (*link)(nil)

var errExchanges = fmt.Errorf("%w: a realm has no exchanges or bindings; use a Topic or a Queue", messaging.ErrUnsupported)

func (l *link) Inspect(ctx context.Context, queue string) (messaging.QueueInfo, error) {
	var info ext.QueueInfo
	err := l.request(ctx, ext.TypeInspect, new(ext.Text(queue)), &info)
	return messaging.QueueInfo(info), err
}

func (l *link) Get(ctx context.Context, queue string, in *driver.Inbound) (_ driver.Settler, err error) {
	s := &stream{link: l}
	var remaining ext.Number
	if s.id, err = l.open(ctx, ext.TypeGet, new(ext.Text(queue)), &remaining, s); err != nil {
		return nil, err
	}
	if !s.Next(in) {
		l.conn.Close(errBadRecord)
		return nil, l.down(ctx)
	}
	in.Remaining = int(remaining)
	return s, nil
}

func (l *link) DeadLetters(ctx context.Context, queue string, limit int) ([]messaging.DeadLetter, error) {
	c := newCall(nil)
	if err := l.roundTrip(ctx, ext.TypeDeadLetters, &ext.Selection{Queue: queue, Limit: limit}, c, nil); err != nil {
		return nil, err
	}
	return c.letters, nil
}

func (l *link) Replay(ctx context.Context, queue string, ids ...string) (int, error) {
	return l.removeDead(ctx, ext.TypeReplay, queue, ids)
}

func (l *link) Discard(ctx context.Context, queue string, ids ...string) (int, error) {
	return l.removeDead(ctx, ext.TypeDiscard, queue, ids)
}

func (l *link) removeDead(ctx context.Context, t ext.Type, queue string, ids []string) (total int, err error) {
	if len(ids) == 0 {
		return l.tally(ctx, t, &ext.Selection{Queue: queue})
	}
	// A longer ID matches nothing, and could overfill a frame.
	ids = slices.DeleteFunc(slices.Clone(ids), func(id string) bool { return len(id) > messaging.MaxNameSize })
	if len(ids) == 0 {
		_, err := l.Inspect(ctx, queue)
		return 0, err
	}
	for some := range slices.Chunk(ids, ext.MaxList) {
		n, err := l.tally(ctx, t, &ext.Selection{Queue: queue, IDs: some})
		if total += n; err != nil {
			return total, err
		}
	}
	return total, nil
}

func (l *link) tally(ctx context.Context, t ext.Type, s *ext.Selection) (int, error) {
	var tally ext.Tally
	if err := l.request(ctx, t, s, &tally); err != nil {
		return 0, err
	}
	if tally.Err.Text != "" {
		return tally.Count, &tally.Err
	}
	return tally.Count, nil
}

func (l *link) Purge(ctx context.Context, queue string) (int, error) {
	var n ext.Number
	err := l.request(ctx, ext.TypePurge, new(ext.Text(queue)), &n)
	return int(n), err
}

func (l *link) DeleteQueue(ctx context.Context, queue string) error {
	return l.request(ctx, ext.TypeDeleteQueue, new(ext.Text(queue)), nil)
}

func (*link) Unbind(context.Context, messaging.Binding) error { return errExchanges }

func (*link) DeleteExchange(context.Context, string) error { return errExchanges }
