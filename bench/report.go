package main

import (
	"bytes"
	"fmt"
	"html"
	"io"
	"slices"
	"strings"
	"time"
)

func rate(r result) float64 { return r.rate }

func (o outcome) print(w io.Writer) {
	fmt.Fprintf(w, "\n### %s\n\n| | msg/s | p50 | p99 | client CPU | allocations |\n|---|--:|--:|--:|--:|--:|\n", o.name)
	for _, c := range o.contenders {
		fmt.Fprintf(w, "| %s | %s | %s | %s | %s | %.1f |\n", c.name,
			count(o.medianOf(c.name, rate)),
			seconds(o.medianOf(c.name, func(r result) float64 { return r.p50 })),
			seconds(o.medianOf(c.name, func(r result) float64 { return r.p99 })),
			seconds(o.medianOf(c.name, func(r result) float64 { return r.cpu })),
			o.medianOf(c.name, func(r result) float64 { return r.allocs }))
	}
	if len(o.targets) > 0 {
		fmt.Fprintln(w)
	}
	for _, t := range o.targets {
		ratios := o.ratios(t)
		if len(ratios) == 0 {
			continue
		}
		median, figure, rival, verdict := quantile(ratios, 0.5), "throughput", t.against[0], "met"
		if len(t.against) > 1 {
			rival = "the better of Watermill and Go CDK"
		}
		if t.cpu {
			figure = "client CPU"
		}
		if median != t.ratio && (median < t.ratio) != t.cpu {
			verdict = "missed"
		}
		fmt.Fprintf(w, "- %s has **%.2f×** the %s of %s (%.2f to %.2f); the target of %v× is %s.\n",
			t.of, median, figure, rival, slices.Min(ratios), slices.Max(ratios), t.ratio, verdict)
	}
}

func count(n float64) string {
	switch {
	case n >= 999_500:
		return fmt.Sprintf("%.3gM", n/1e6)
	case n >= 999.5:
		return fmt.Sprintf("%.3gk", n/1e3)
	}
	return fmt.Sprintf("%.3g", n)
}

// seconds shows a time to three digits.
func seconds(s float64) string {
	if s == 0 {
		return "–"
	}
	d, unit := time.Duration(s*float64(time.Second)), time.Nanosecond
	for d/unit >= 1000 {
		unit *= 10
	}
	return d.Round(unit).String()
}

// chart draws the throughput in each scenario that has targets, to its own scale.
func chart(outcomes []outcome) []byte {
	const labelWidth, barWidth, row = 230, 420, 20
	var body bytes.Buffer
	y := 0
	for _, o := range outcomes {
		if len(o.targets) == 0 {
			continue
		}
		y += row + row/2
		fmt.Fprintf(&body, `<text x="10" y="%d" font-weight="bold">%s</text>`+"\n", y, html.EscapeString(o.name))
		var top float64
		for _, c := range o.contenders {
			top = max(top, o.medianOf(c.name, rate))
		}
		for _, c := range o.contenders {
			y += row
			value, colour := o.medianOf(c.name, rate), "#a8b0b8"
			if strings.HasPrefix(c.name, "Ferry") {
				colour = "#1769aa"
			}
			width := int(barWidth * value / top)
			fmt.Fprintf(&body, `<text x="%d" y="%d" text-anchor="end">%s</text><rect x="%d" y="%d" width="%d" height="14" fill="%s"/><text x="%d" y="%d">%s/s</text>`+"\n",
				labelWidth-8, y, html.EscapeString(c.name), labelWidth, y-12, width, colour, labelWidth+width+6, y, count(value))
		}
	}
	return fmt.Appendf(nil, `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" font-family="sans-serif" font-size="13">`+"\n"+
		`<rect width="100%%" height="100%%" fill="white"/>`+"\n%s</svg>\n", labelWidth+barWidth+80, y+row, &body)
}
