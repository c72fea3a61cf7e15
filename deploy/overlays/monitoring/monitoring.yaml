# Made by scripts/render-deploy. Do not edit.
---
# Source: thresher/templates/monitoring.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: thresher-dashboard-job
  labels:
    app.kubernetes.io/instance: thresher
    app.kubernetes.io/name: thresher
    grafana_dashboard: "1"
data:
  thresher-job.json: |
    {
     "annotations": {},
     "description": "Whether one job's density is on target, what traffic it saves, and who is holding it up.",
     "editable": true,
     "fiscalYearStartMonth": 0,
     "graphTooltip": 1,
     "links": [
      {
       "asDropdown": false,
       "icon": "",
       "includeVars": false,
       "keepTime": true,
       "tags": [
        "thresher"
       ],
       "targetBlank": false,
       "title": "thresher",
       "tooltip": "",
       "type": "dashboards"
      }
     ],
     "panels": [
      {
       "collapsed": false,
       "gridPos": {
        "h": 1,
        "w": 24,
        "x": 0,
        "y": 0
       },
       "id": 1,
       "panels": [],
       "title": "At a glance",
       "type": "row"
      },
      {
       "datasource": {
        "type": "prometheus",
        "uid": "${datasource}"
       },
       "description": "The part of the gradient that a step sends.",
       "fieldConfig": {
        "defaults": {
         "decimals": 2,
         "thresholds": {
          "mode": "absolute",
          "steps": [
           {
            "color": "text",
            "value": null
           }
          ]
         },
         "unit": "percentunit"
        },
        "overrides": []
       },
       "gridPos": {
        "h": 4,
        "w": 4,
        "x": 0,
        "y": 1
       },
       "id": 2,
       "options": {
        "colorMode": "value",
        "graphMode": "none",
        "justifyMode": "auto",
        "orientation": "auto",
        "percentChangeColorMode": "standard",
        "reduceOptions": {
         "calcs": [
          "lastNotNull"
         ]
        },
        "showPercentChange": false,
        "textMode": "value",
        "wideLayout": true
       },
       "repeatDirection": "h",
       "targets": [
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "sum(rate(thresher_job_selected_values_total{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\"}[$__rate_interval])) / sum(rate(thresher_job_offered_values_total{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\"}[$__rate_interval]))",
         "instant": true,
         "legendFormat": "",
         "range": false,
         "refId": "A"
        }
       ],
       "title": "Density",
       "transparent": false,
       "type": "stat"
      },
      {
       "datasource": {
        "type": "prometheus",
        "uid": "${datasource}"
       },
       "description": "100% is on target. The method trim never goes above it.",
       "fieldConfig": {
        "defaults": {
         "decimals": 0,
         "thresholds": {
          "mode": "absolute",
          "steps": [
           {
            "color": "red",
            "value": null
           },
           {
            "color": "orange",
            "value": 0.75
           },
           {
            "color": "green",
            "value": 0.9
           },
           {
            "color": "orange",
            "value": 1.1
           },
           {
            "color": "red",
            "value": 1.25
           }
          ]
         },
         "unit": "percentunit"
        },
        "overrides": []
       },
       "gridPos": {
        "h": 4,
        "w": 4,
        "x": 4,
        "y": 1
       },
       "id": 3,
       "options": {
        "colorMode": "value",
        "graphMode": "none",
        "justifyMode": "auto",
        "orientation": "auto",
        "percentChangeColorMode": "standard",
        "reduceOptions": {
         "calcs": [
          "lastNotNull"
         ]
        },
        "showPercentChange": false,
        "textMode": "value",
        "wideLayout": true
       },
       "repeatDirection": "h",
       "targets": [
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "sum(rate(thresher_job_selected_values_total{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\"}[$__rate_interval])) / sum(rate(thresher_job_offered_values_total{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\"}[$__rate_interval])) / max(avg_over_time(thresher_job_target_density_ratio{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\"}[$__rate_interval]))",
         "instant": true,
         "legendFormat": "",
         "range": false,
         "refId": "A"
        }
       ],
       "title": "Density against target",
       "transparent": false,
       "type": "stat"
      },
      {
       "datasource": {
        "type": "prometheus",
        "uid": "${datasource}"
       },
       "description": "Both directions, with headers, against dense fp32 through the same shards.",
       "fieldConfig": {
        "defaults": {
         "decimals": 1,
         "thresholds": {
          "mode": "absolute",
          "steps": [
           {
            "color": "text",
            "value": null
           }
          ]
         },
         "unit": "percentunit"
        },
        "overrides": []
       },
       "gridPos": {
        "h": 4,
        "w": 4,
        "x": 8,
        "y": 1
       },
       "id": 4,
       "options": {
        "colorMode": "value",
        "graphMode": "none",
        "justifyMode": "auto",
        "orientation": "auto",
        "percentChangeColorMode": "standard",
        "reduceOptions": {
         "calcs": [
          "lastNotNull"
         ]
        },
        "showPercentChange": false,
        "textMode": "value",
        "wideLayout": true
       },
       "repeatDirection": "h",
       "targets": [
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "1 - (sum(rate(thresher_job_received_bytes_total{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\"}[$__rate_interval])) + sum(rate(thresher_job_sent_bytes_total{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\"}[$__rate_interval]))) / (2 * sum(rate(thresher_job_dense_bytes_total{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\"}[$__rate_interval])) > 0)",
         "instant": true,
         "legendFormat": "",
         "range": false,
         "refId": "A"
        }
       ],
       "title": "Traffic saved",
       "transparent": false,
       "type": "stat"
      },
      {
       "datasource": {
        "type": "prometheus",
        "uid": "${datasource}"
       },
       "description": "Committed steps.",
       "fieldConfig": {
        "defaults": {
         "decimals": 1,
         "thresholds": {
          "mode": "absolute",
          "steps": [
           {
            "color": "text",
            "value": null
           }
          ]
         },
         "unit": "short"
        },
        "overrides": []
       },
       "gridPos": {
        "h": 4,
        "w": 4,
        "x": 12,
        "y": 1
       },
       "id": 5,
       "options": {
        "colorMode": "value",
        "graphMode": "none",
        "justifyMode": "auto",
        "orientation": "auto",
        "percentChangeColorMode": "standard",
        "reduceOptions": {
         "calcs": [
          "lastNotNull"
         ]
        },
        "showPercentChange": false,
        "textMode": "value",
        "wideLayout": true
       },
       "repeatDirection": "h",
       "targets": [
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "sum(rate(thresher_job_steps_total{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\"}[$__rate_interval]))",
         "instant": true,
         "legendFormat": "",
         "range": false,
         "refId": "A"
        }
       ],
       "title": "Steps per second",
       "transparent": false,
       "type": "stat"
      },
      {
       "datasource": {
        "type": "prometheus",
        "uid": "${datasource}"
       },
       "description": "The rank that costs the job most, and the share of wall time lost to it.",
       "fieldConfig": {
        "defaults": {
         "decimals": 0,
         "thresholds": {
          "mode": "absolute",
          "steps": [
           {
            "color": "green",
            "value": null
           },
           {
            "color": "orange",
            "value": 0.1
           },
           {
            "color": "red",
            "value": 0.2
           }
          ]
         },
         "unit": "percentunit"
        },
        "overrides": []
       },
       "gridPos": {
        "h": 4,
        "w": 4,
        "x": 16,
        "y": 1
       },
       "id": 6,
       "options": {
        "colorMode": "value",
        "graphMode": "none",
        "justifyMode": "auto",
        "orientation": "auto",
        "percentChangeColorMode": "standard",
        "reduceOptions": {
         "calcs": [
          "lastNotNull"
         ]
        },
        "showPercentChange": false,
        "textMode": "value_and_name",
        "wideLayout": true
       },
       "repeatDirection": "h",
       "targets": [
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "topk(1, sum by (rank) (rate(thresher_job_rank_lag_seconds_total{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\"}[$__rate_interval])))",
         "instant": true,
         "legendFormat": "rank {{rank}}",
         "range": false,
         "refId": "A"
        }
       ],
       "title": "Straggler",
       "transparent": false,
       "type": "stat"
      },
      {
       "datasource": {
        "type": "prometheus",
        "uid": "${datasource}"
       },
       "description": "A rank that the open round has been waiting for, for more than a second.",
       "fieldConfig": {
        "defaults": {
         "noValue": "nobody",
         "thresholds": {
          "mode": "absolute",
          "steps": [
           {
            "color": "green",
            "value": null
           },
           {
            "color": "orange",
            "value": 1
           },
           {
            "color": "red",
            "value": 120
           }
          ]
         },
         "unit": "s"
        },
        "overrides": []
       },
       "gridPos": {
        "h": 4,
        "w": 4,
        "x": 20,
        "y": 1
       },
       "id": 7,
       "options": {
        "colorMode": "value",
        "graphMode": "none",
        "justifyMode": "auto",
        "orientation": "auto",
        "percentChangeColorMode": "standard",
        "reduceOptions": {
         "calcs": [
          "lastNotNull"
         ]
        },
        "showPercentChange": false,
        "textMode": "value_and_name",
        "wideLayout": true
       },
       "repeatDirection": "h",
       "targets": [
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "topk(1, max by (rank) (thresher_job_waiting_seconds{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\"}))",
         "instant": true,
         "legendFormat": "rank {{rank}}",
         "range": false,
         "refId": "A"
        }
       ],
       "title": "Waiting for",
       "transparent": false,
       "type": "stat"
      },
      {
       "collapsed": false,
       "gridPos": {
        "h": 1,
        "w": 24,
        "x": 0,
        "y": 5
       },
       "id": 8,
       "panels": [],
       "title": "Density and traffic",
       "type": "row"
      },
      {
       "datasource": {
        "type": "prometheus",
        "uid": "${datasource}"
       },
       "description": "Values selected over values offered. The target falls during a warm-up.",
       "fieldConfig": {
        "defaults": {
         "custom": {
          "axisSoftMin": 0
         },
         "unit": "percentunit"
        },
        "overrides": []
       },
       "gridPos": {
        "h": 8,
        "w": 8,
        "x": 0,
        "y": 6
       },
       "id": 9,
       "options": {
        "legend": {
         "calcs": [],
         "displayMode": "list",
         "placement": "bottom",
         "showLegend": true
        },
        "tooltip": {
         "mode": "multi",
         "sort": "desc"
        }
       },
       "repeatDirection": "h",
       "targets": [
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "sum(rate(thresher_job_selected_values_total{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\"}[$__rate_interval])) / sum(rate(thresher_job_offered_values_total{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\"}[$__rate_interval]))",
         "instant": false,
         "legendFormat": "measured",
         "range": true,
         "refId": "A"
        },
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "max(thresher_job_target_density_ratio{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\"})",
         "instant": false,
         "legendFormat": "target",
         "range": true,
         "refId": "B"
        }
       ],
       "title": "Density and target",
       "transparent": false,
       "type": "timeseries"
      },
      {
       "datasource": {
        "type": "prometheus",
        "uid": "${datasource}"
       },
       "description": "Of all workers, with headers, beside what dense fp32 would take.",
       "fieldConfig": {
        "defaults": {
         "custom": {
          "axisSoftMin": 1000,
          "scaleDistribution": {
           "log": 10,
           "type": "log"
          }
         },
         "unit": "Bps"
        },
        "overrides": []
       },
       "gridPos": {
        "h": 8,
        "w": 8,
        "x": 8,
        "y": 6
       },
       "id": 10,
       "options": {
        "legend": {
         "calcs": [],
         "displayMode": "list",
         "placement": "bottom",
         "showLegend": true
        },
        "tooltip": {
         "mode": "multi",
         "sort": "desc"
        }
       },
       "repeatDirection": "h",
       "targets": [
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "sum(rate(thresher_job_received_bytes_total{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\"}[$__rate_interval]))",
         "instant": false,
         "legendFormat": "to shards",
         "range": true,
         "refId": "A"
        },
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "sum(rate(thresher_job_sent_bytes_total{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\"}[$__rate_interval]))",
         "instant": false,
         "legendFormat": "from shards",
         "range": true,
         "refId": "B"
        },
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "sum(rate(thresher_job_dense_bytes_total{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\"}[$__rate_interval]))",
         "instant": false,
         "legendFormat": "dense, each way",
         "range": true,
         "refId": "C"
        }
       ],
       "title": "Traffic",
       "transparent": false,
       "type": "timeseries"
      },
      {
       "datasource": {
        "type": "prometheus",
        "uid": "${datasource}"
       },
       "description": "What a worker's link must carry for one step.",
       "fieldConfig": {
        "defaults": {
         "custom": {
          "axisSoftMin": 0
         },
         "unit": "decbytes"
        },
        "overrides": []
       },
       "gridPos": {
        "h": 8,
        "w": 8,
        "x": 16,
        "y": 6
       },
       "id": 11,
       "options": {
        "legend": {
         "calcs": [],
         "displayMode": "list",
         "placement": "bottom",
         "showLegend": true
        },
        "tooltip": {
         "mode": "multi",
         "sort": "desc"
        }
       },
       "repeatDirection": "h",
       "targets": [
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "sum(rate(thresher_job_received_bytes_total{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\"}[$__rate_interval])) / (sum(rate(thresher_job_steps_total{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\"}[$__rate_interval])) + sum(rate(thresher_job_skipped_steps_total{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\"}[$__rate_interval])) > 0) / max(thresher_job_workers{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\"})",
         "instant": false,
         "legendFormat": "to shards",
         "range": true,
         "refId": "A"
        },
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "sum(rate(thresher_job_sent_bytes_total{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\"}[$__rate_interval])) / (sum(rate(thresher_job_steps_total{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\"}[$__rate_interval])) + sum(rate(thresher_job_skipped_steps_total{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\"}[$__rate_interval])) > 0) / max(thresher_job_workers{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\"})",
         "instant": false,
         "legendFormat": "from shards",
         "range": true,
         "refId": "B"
        }
       ],
       "title": "Bytes per worker and step",
       "transparent": false,
       "type": "timeseries"
      },
      {
       "collapsed": false,
       "gridPos": {
        "h": 1,
        "w": 24,
        "x": 0,
        "y": 14
       },
       "id": 12,
       "panels": [],
       "title": "Who is holding the job up",
       "type": "row"
      },
      {
       "datasource": {
        "type": "prometheus",
        "uid": "${datasource}"
       },
       "description": "How long after the median worker a rank arrived when it came last, as a share of wall time. One long wait counts when it ends, and may pass 100%. A job of more than 32 workers shows the 32 that most recently came last.",
       "fieldConfig": {
        "defaults": {
         "custom": {
          "axisSoftMin": 0
         },
         "unit": "percentunit"
        },
        "overrides": []
       },
       "gridPos": {
        "h": 8,
        "w": 8,
        "x": 0,
        "y": 15
       },
       "id": 13,
       "options": {
        "legend": {
         "calcs": [],
         "displayMode": "list",
         "placement": "bottom",
         "showLegend": true
        },
        "tooltip": {
         "mode": "multi",
         "sort": "desc"
        }
       },
       "repeatDirection": "h",
       "targets": [
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "sum by (rank) (rate(thresher_job_rank_lag_seconds_total{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\"}[$__rate_interval]))",
         "instant": false,
         "legendFormat": "rank {{rank}}",
         "range": true,
         "refId": "A"
        }
       ],
       "title": "Time lost to each rank",
       "transparent": false,
       "type": "timeseries"
      },
      {
       "datasource": {
        "type": "prometheus",
        "uid": "${datasource}"
       },
       "description": "A step's time outside thresher. A slow device or data loader shows here.",
       "fieldConfig": {
        "defaults": {
         "custom": {
          "axisSoftMin": 0
         },
         "unit": "s"
        },
        "overrides": []
       },
       "gridPos": {
        "h": 8,
        "w": 8,
        "x": 8,
        "y": 15
       },
       "id": 14,
       "options": {
        "legend": {
         "calcs": [],
         "displayMode": "list",
         "placement": "bottom",
         "showLegend": true
        },
        "tooltip": {
         "mode": "multi",
         "sort": "desc"
        }
       },
       "repeatDirection": "h",
       "targets": [
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "sum by (rank) (rate(thresher_job_rank_phase_seconds_total{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\", phase=\"compute\"}[$__rate_interval])) / sum by (rank) (rate(thresher_job_rank_reported_steps_total{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\"}[$__rate_interval]))",
         "instant": false,
         "legendFormat": "rank {{rank}}",
         "range": true,
         "refId": "A"
        }
       ],
       "title": "Compute by rank",
       "transparent": false,
       "type": "timeseries"
      },
      {
       "datasource": {
        "type": "prometheus",
        "uid": "${datasource}"
       },
       "description": "A step's time on the network. A slow link shows here.",
       "fieldConfig": {
        "defaults": {
         "custom": {
          "axisSoftMin": 0
         },
         "unit": "s"
        },
        "overrides": []
       },
       "gridPos": {
        "h": 8,
        "w": 8,
        "x": 16,
        "y": 15
       },
       "id": 15,
       "options": {
        "legend": {
         "calcs": [],
         "displayMode": "list",
         "placement": "bottom",
         "showLegend": true
        },
        "tooltip": {
         "mode": "multi",
         "sort": "desc"
        }
       },
       "repeatDirection": "h",
       "targets": [
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "sum by (rank) (rate(thresher_job_rank_phase_seconds_total{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\", phase=\"transfer\"}[$__rate_interval])) / sum by (rank) (rate(thresher_job_rank_reported_steps_total{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\"}[$__rate_interval]))",
         "instant": false,
         "legendFormat": "rank {{rank}}",
         "range": true,
         "refId": "A"
        }
       ],
       "title": "Transfer by rank",
       "transparent": false,
       "type": "timeseries"
      },
      {
       "datasource": {
        "type": "prometheus",
        "uid": "${datasource}"
       },
       "description": "The mean over workers. compute is outside thresher; select, copy and decode are the worker's; transfer is the network's; queue and sum the shard's; wait is for peers.",
       "fieldConfig": {
        "defaults": {
         "custom": {
          "axisSoftMin": 0,
          "fillOpacity": 60,
          "lineWidth": 0,
          "stacking": {
           "mode": "normal"
          }
         },
         "unit": "s"
        },
        "overrides": []
       },
       "gridPos": {
        "h": 8,
        "w": 8,
        "x": 0,
        "y": 23
       },
       "id": 16,
       "options": {
        "legend": {
         "calcs": [],
         "displayMode": "list",
         "placement": "bottom",
         "showLegend": true
        },
        "tooltip": {
         "mode": "multi",
         "sort": "desc"
        }
       },
       "repeatDirection": "h",
       "targets": [
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "sum by (phase) (rate(thresher_job_phase_seconds_total{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\"}[$__rate_interval])) / on () group_left sum(rate(thresher_job_reported_steps_total{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\"}[$__rate_interval]))",
         "instant": false,
         "legendFormat": "{{phase}}",
         "range": true,
         "refId": "A"
        }
       ],
       "title": "Step time by phase",
       "transparent": false,
       "type": "timeseries"
      },
      {
       "datasource": {
        "type": "prometheus",
        "uid": "${datasource}"
       },
       "description": "In the last step before each scrape. In a healthy job it wanders.",
       "fieldConfig": {
        "defaults": {
         "custom": {
          "axisSoftMin": 0,
          "drawStyle": "points"
         },
         "decimals": 0,
         "unit": "none"
        },
        "overrides": []
       },
       "gridPos": {
        "h": 8,
        "w": 8,
        "x": 8,
        "y": 23
       },
       "id": 17,
       "options": {
        "legend": {
         "calcs": [],
         "displayMode": "list",
         "placement": "bottom",
         "showLegend": true
        },
        "tooltip": {
         "mode": "multi",
         "sort": "desc"
        }
       },
       "repeatDirection": "h",
       "targets": [
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "max(thresher_job_last_rank{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\"})",
         "instant": false,
         "legendFormat": "rank",
         "range": true,
         "refId": "A"
        }
       ],
       "title": "Last rank to arrive",
       "transparent": false,
       "type": "timeseries"
      },
      {
       "datasource": {
        "type": "prometheus",
        "uid": "${datasource}"
       },
       "description": "How long the open round has been waiting for a rank, if for more than a second. At the workers' timeout, 300 s by default, the job fails.",
       "fieldConfig": {
        "defaults": {
         "custom": {
          "axisSoftMin": 0
         },
         "noValue": "none",
         "unit": "s"
        },
        "overrides": []
       },
       "gridPos": {
        "h": 8,
        "w": 8,
        "x": 16,
        "y": 23
       },
       "id": 18,
       "options": {
        "legend": {
         "calcs": [],
         "displayMode": "list",
         "placement": "bottom",
         "showLegend": true
        },
        "tooltip": {
         "mode": "multi",
         "sort": "desc"
        }
       },
       "repeatDirection": "h",
       "targets": [
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "max by (rank) (thresher_job_waiting_seconds{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\"})",
         "instant": false,
         "legendFormat": "rank {{rank}}",
         "range": true,
         "refId": "A"
        }
       ],
       "title": "Long waits",
       "transparent": false,
       "type": "timeseries"
      },
      {
       "collapsed": false,
       "gridPos": {
        "h": 1,
        "w": 24,
        "x": 0,
        "y": 31
       },
       "id": 19,
       "panels": [],
       "title": "Loss, and what the keeper holds",
       "type": "row"
      },
      {
       "datasource": {
        "type": "prometheus",
        "uid": "${datasource}"
       },
       "description": "What the workers give replica.log under a name with loss in it: a second's mean.",
       "fieldConfig": {
        "defaults": {
         "custom": {},
         "noValue": "not logged",
         "unit": "none"
        },
        "overrides": []
       },
       "gridPos": {
        "h": 8,
        "w": 12,
        "x": 0,
        "y": 32
       },
       "id": 20,
       "options": {
        "legend": {
         "calcs": [],
         "displayMode": "list",
         "placement": "bottom",
         "showLegend": true
        },
        "tooltip": {
         "mode": "multi",
         "sort": "desc"
        }
       },
       "repeatDirection": "h",
       "targets": [
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "max by (name) (thresher_job_logged{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\", name=~\".*loss.*\"})",
         "instant": false,
         "legendFormat": "{{name}}",
         "range": true,
         "refId": "A"
        }
       ],
       "title": "Loss",
       "transparent": false,
       "type": "timeseries"
      },
      {
       "datasource": {
        "type": "prometheus",
        "uid": "${datasource}"
       },
       "description": "Whatever else the workers give replica.log: a second's mean.",
       "fieldConfig": {
        "defaults": {
         "custom": {},
         "noValue": "none",
         "unit": "none"
        },
        "overrides": []
       },
       "gridPos": {
        "h": 8,
        "w": 12,
        "x": 12,
        "y": 32
       },
       "id": 21,
       "options": {
        "legend": {
         "calcs": [],
         "displayMode": "list",
         "placement": "bottom",
         "showLegend": true
        },
        "tooltip": {
         "mode": "multi",
         "sort": "desc"
        }
       },
       "repeatDirection": "h",
       "targets": [
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "max by (name) (thresher_job_logged{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\", name!~\".*loss.*\"})",
         "instant": false,
         "legendFormat": "{{name}}",
         "range": true,
         "refId": "A"
        }
       ],
       "title": "Other logged numbers",
       "transparent": false,
       "type": "timeseries"
      },
      {
       "datasource": {
        "type": "prometheus",
        "uid": "${datasource}"
       },
       "description": "Whether the keeper holds the job's final model. A worker resumes an unfinished job.",
       "fieldConfig": {
        "defaults": {
         "mappings": [
          {
           "options": {
            "0": {
             "color": "text",
             "text": "unfinished"
            },
            "1": {
             "color": "green",
             "text": "finished"
            }
           },
           "type": "value"
          }
         ],
         "noValue": "no keeper",
         "thresholds": {
          "mode": "absolute",
          "steps": [
           {
            "color": "text",
            "value": null
           }
          ]
         },
         "unit": "none"
        },
        "overrides": []
       },
       "gridPos": {
        "h": 4,
        "w": 6,
        "x": 0,
        "y": 40
       },
       "id": 22,
       "options": {
        "colorMode": "value",
        "graphMode": "none",
        "justifyMode": "auto",
        "orientation": "auto",
        "percentChangeColorMode": "standard",
        "reduceOptions": {
         "calcs": [
          "lastNotNull"
         ]
        },
        "showPercentChange": false,
        "textMode": "value",
        "wideLayout": true
       },
       "repeatDirection": "h",
       "targets": [
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "max(thresher_kept_finished{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\"})",
         "instant": true,
         "legendFormat": "",
         "range": false,
         "refId": "A"
        }
       ],
       "title": "End",
       "transparent": false,
       "type": "stat"
      },
      {
       "datasource": {
        "type": "prometheus",
        "uid": "${datasource}"
       },
       "description": "The step that is safe on disk. If all workers die, the job resumes from it.",
       "fieldConfig": {
        "defaults": {
         "noValue": "no keeper",
         "thresholds": {
          "mode": "absolute",
          "steps": [
           {
            "color": "text",
            "value": null
           }
          ]
         },
         "unit": "locale"
        },
        "overrides": []
       },
       "gridPos": {
        "h": 4,
        "w": 6,
        "x": 6,
        "y": 40
       },
       "id": 23,
       "options": {
        "colorMode": "value",
        "graphMode": "none",
        "justifyMode": "auto",
        "orientation": "auto",
        "percentChangeColorMode": "standard",
        "reduceOptions": {
         "calcs": [
          "lastNotNull"
         ]
        },
        "showPercentChange": false,
        "textMode": "value",
        "wideLayout": true
       },
       "repeatDirection": "h",
       "targets": [
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "max(thresher_kept_step{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\"})",
         "instant": true,
         "legendFormat": "",
         "range": false,
         "refId": "A"
        }
       ],
       "title": "Kept step",
       "transparent": false,
       "type": "stat"
      },
      {
       "datasource": {
        "type": "prometheus",
        "uid": "${datasource}"
       },
       "description": "What the keeper's files of the job take.",
       "fieldConfig": {
        "defaults": {
         "noValue": "no keeper",
         "thresholds": {
          "mode": "absolute",
          "steps": [
           {
            "color": "text",
            "value": null
           }
          ]
         },
         "unit": "decbytes"
        },
        "overrides": []
       },
       "gridPos": {
        "h": 4,
        "w": 6,
        "x": 12,
        "y": 40
       },
       "id": 24,
       "options": {
        "colorMode": "value",
        "graphMode": "none",
        "justifyMode": "auto",
        "orientation": "auto",
        "percentChangeColorMode": "standard",
        "reduceOptions": {
         "calcs": [
          "lastNotNull"
         ]
        },
        "showPercentChange": false,
        "textMode": "value",
        "wideLayout": true
       },
       "repeatDirection": "h",
       "targets": [
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "max(thresher_kept_bytes{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\"})",
         "instant": true,
         "legendFormat": "",
         "range": false,
         "refId": "A"
        }
       ],
       "title": "Kept on disk",
       "transparent": false,
       "type": "stat"
      },
      {
       "datasource": {
        "type": "prometheus",
        "uid": "${datasource}"
       },
       "description": "While the keeper cannot store the job, as with a full disk, the job trains on.",
       "fieldConfig": {
        "defaults": {
         "mappings": [
          {
           "options": {
            "0": {
             "color": "green",
             "text": "healthy"
            },
            "1": {
             "color": "red",
             "text": "failing"
            }
           },
           "type": "value"
          }
         ],
         "noValue": "no keeper",
         "thresholds": {
          "mode": "absolute",
          "steps": [
           {
            "color": "text",
            "value": null
           }
          ]
         },
         "unit": "none"
        },
        "overrides": []
       },
       "gridPos": {
        "h": 4,
        "w": 6,
        "x": 18,
        "y": 40
       },
       "id": 25,
       "options": {
        "colorMode": "value",
        "graphMode": "none",
        "justifyMode": "auto",
        "orientation": "auto",
        "percentChangeColorMode": "standard",
        "reduceOptions": {
         "calcs": [
          "lastNotNull"
         ]
        },
        "showPercentChange": false,
        "textMode": "value",
        "wideLayout": true
       },
       "repeatDirection": "h",
       "targets": [
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "max(thresher_kept_failing{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\"})",
         "instant": true,
         "legendFormat": "",
         "range": false,
         "refId": "A"
        }
       ],
       "title": "Keeper",
       "transparent": false,
       "type": "stat"
      },
      {
       "collapsed": false,
       "gridPos": {
        "h": 1,
        "w": 24,
        "x": 0,
        "y": 44
       },
       "id": 26,
       "panels": [],
       "title": "Unequal machines",
       "type": "row"
      },
      {
       "datasource": {
        "type": "prometheus",
        "uid": "${datasource}"
       },
       "description": "The steps that it takes itself in a second. The job's steps are the fastest one's.",
       "fieldConfig": {
        "defaults": {
         "custom": {
          "axisSoftMin": 0
         },
         "noValue": "in lockstep",
         "unit": "short"
        },
        "overrides": []
       },
       "gridPos": {
        "h": 8,
        "w": 8,
        "x": 0,
        "y": 45
       },
       "id": 27,
       "options": {
        "legend": {
         "calcs": [],
         "displayMode": "list",
         "placement": "bottom",
         "showLegend": true
        },
        "tooltip": {
         "mode": "multi",
         "sort": "desc"
        }
       },
       "repeatDirection": "h",
       "targets": [
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "max by (rank, host) (thresher_job_member_steps_per_second{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\"})",
         "instant": false,
         "legendFormat": "{{rank}} on {{host}}",
         "range": true,
         "refId": "A"
        }
       ],
       "title": "Speed of each replica",
       "transparent": false,
       "type": "timeseries"
      },
      {
       "datasource": {
        "type": "prometheus",
        "uid": "${datasource}"
       },
       "description": "By each replica's steps, and the samples in them.",
       "fieldConfig": {
        "defaults": {
         "custom": {
          "axisSoftMin": 0
         },
         "noValue": "not replicas",
         "unit": "percentunit"
        },
        "overrides": []
       },
       "gridPos": {
        "h": 8,
        "w": 8,
        "x": 8,
        "y": 45
       },
       "id": 28,
       "options": {
        "legend": {
         "calcs": [],
         "displayMode": "list",
         "placement": "bottom",
         "showLegend": true
        },
        "tooltip": {
         "mode": "multi",
         "sort": "desc"
        }
       },
       "repeatDirection": "h",
       "targets": [
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "max by (rank, host) (thresher_job_member_share_ratio{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\"})",
         "instant": false,
         "legendFormat": "{{rank}} on {{host}}",
         "range": true,
         "refId": "A"
        }
       ],
       "title": "Share of the work",
       "transparent": false,
       "type": "timeseries"
      },
      {
       "datasource": {
        "type": "prometheus",
        "uid": "${datasource}"
       },
       "description": "As the rounds have shown it. With compression auto, the slowest sets the density.",
       "fieldConfig": {
        "defaults": {
         "custom": {
          "axisSoftMin": 0
         },
         "noValue": "in lockstep",
         "unit": "Bps"
        },
        "overrides": []
       },
       "gridPos": {
        "h": 8,
        "w": 8,
        "x": 16,
        "y": 45
       },
       "id": 29,
       "options": {
        "legend": {
         "calcs": [],
         "displayMode": "list",
         "placement": "bottom",
         "showLegend": true
        },
        "tooltip": {
         "mode": "multi",
         "sort": "desc"
        }
       },
       "repeatDirection": "h",
       "targets": [
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "max by (rank, host) (thresher_job_member_link_bytes_per_second{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\"})",
         "instant": false,
         "legendFormat": "{{rank}} on {{host}}",
         "range": true,
         "refId": "A"
        }
       ],
       "title": "Link of each replica",
       "transparent": false,
       "type": "timeseries"
      },
      {
       "collapsed": false,
       "gridPos": {
        "h": 1,
        "w": 24,
        "x": 0,
        "y": 53
       },
       "id": 30,
       "panels": [],
       "title": "Elastic jobs",
       "type": "row"
      },
      {
       "datasource": {
        "type": "prometheus",
        "uid": "${datasource}"
       },
       "description": "Of an elastic job. Below min_workers it waits. Those joining are getting its state.",
       "fieldConfig": {
        "defaults": {
         "custom": {
          "axisSoftMin": 0
         },
         "noValue": "not elastic",
         "unit": "short"
        },
        "overrides": []
       },
       "gridPos": {
        "h": 8,
        "w": 8,
        "x": 0,
        "y": 54
       },
       "id": 31,
       "options": {
        "legend": {
         "calcs": [],
         "displayMode": "list",
         "placement": "bottom",
         "showLegend": true
        },
        "tooltip": {
         "mode": "multi",
         "sort": "desc"
        }
       },
       "repeatDirection": "h",
       "targets": [
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "max(thresher_job_workers{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\"}) and max(thresher_job_min_workers{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\"})",
         "instant": false,
         "legendFormat": "members",
         "range": true,
         "refId": "A"
        },
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "max(thresher_job_joining_workers{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\"})",
         "instant": false,
         "legendFormat": "joining",
         "range": true,
         "refId": "B"
        },
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "max(thresher_job_min_workers{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\"})",
         "instant": false,
         "legendFormat": "min_workers",
         "range": true,
         "refId": "C"
        }
       ],
       "title": "Members",
       "transparent": false,
       "type": "timeseries"
      },
      {
       "datasource": {
        "type": "prometheus",
        "uid": "${datasource}"
       },
       "description": "In a minute. left and failed said so; disconnected is a dead process; silent is frozen or cut off; cut_off could not reach one shard; late exceeded the job's grace.",
       "fieldConfig": {
        "defaults": {
         "custom": {
          "axisSoftMin": 0
         },
         "noValue": "not elastic",
         "unit": "short"
        },
        "overrides": []
       },
       "gridPos": {
        "h": 8,
        "w": 8,
        "x": 8,
        "y": 54
       },
       "id": 32,
       "options": {
        "legend": {
         "calcs": [],
         "displayMode": "list",
         "placement": "bottom",
         "showLegend": true
        },
        "tooltip": {
         "mode": "multi",
         "sort": "desc"
        }
       },
       "repeatDirection": "h",
       "targets": [
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "60 * sum(rate(thresher_job_joins_total{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\"}[$__rate_interval]))",
         "instant": false,
         "legendFormat": "joined",
         "range": true,
         "refId": "A"
        },
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "60 * sum by (cause) (rate(thresher_job_drops_total{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\"}[$__rate_interval]))",
         "instant": false,
         "legendFormat": "{{cause}}",
         "range": true,
         "refId": "B"
        }
       ],
       "title": "Joins and drops",
       "transparent": false,
       "type": "timeseries"
      },
      {
       "datasource": {
        "type": "prometheus",
        "uid": "${datasource}"
       },
       "description": "The state that members send through the shards to workers that join or catch up.",
       "fieldConfig": {
        "defaults": {
         "custom": {
          "axisSoftMin": 0
         },
         "noValue": "not elastic",
         "unit": "Bps"
        },
        "overrides": []
       },
       "gridPos": {
        "h": 8,
        "w": 8,
        "x": 16,
        "y": 54
       },
       "id": 33,
       "options": {
        "legend": {
         "calcs": [],
         "displayMode": "list",
         "placement": "bottom",
         "showLegend": true
        },
        "tooltip": {
         "mode": "multi",
         "sort": "desc"
        }
       },
       "repeatDirection": "h",
       "targets": [
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "sum(rate(thresher_job_transferred_bytes_total{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\"}[$__rate_interval]))",
         "instant": false,
         "legendFormat": "state",
         "range": true,
         "refId": "A"
        }
       ],
       "title": "Transfers",
       "transparent": false,
       "type": "timeseries"
      },
      {
       "collapsed": false,
       "gridPos": {
        "h": 1,
        "w": 24,
        "x": 0,
        "y": 62
       },
       "id": 34,
       "panels": [],
       "title": "Training and selection",
       "type": "row"
      },
      {
       "datasource": {
        "type": "prometheus",
        "uid": "${datasource}"
       },
       "description": "A step is skipped when some rank has Inf or NaN. A GradScaler causes a few.",
       "fieldConfig": {
        "defaults": {
         "custom": {
          "axisSoftMin": 0
         },
         "unit": "ops"
        },
        "overrides": []
       },
       "gridPos": {
        "h": 8,
        "w": 8,
        "x": 0,
        "y": 63
       },
       "id": 35,
       "options": {
        "legend": {
         "calcs": [],
         "displayMode": "list",
         "placement": "bottom",
         "showLegend": true
        },
        "tooltip": {
         "mode": "multi",
         "sort": "desc"
        }
       },
       "repeatDirection": "h",
       "targets": [
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "sum(rate(thresher_job_steps_total{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\"}[$__rate_interval]))",
         "instant": false,
         "legendFormat": "committed",
         "range": true,
         "refId": "A"
        },
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "sum(rate(thresher_job_skipped_steps_total{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\"}[$__rate_interval]))",
         "instant": false,
         "legendFormat": "skipped",
         "range": true,
         "refId": "B"
        }
       ],
       "title": "Steps",
       "transparent": false,
       "type": "timeseries"
      },
      {
       "datasource": {
        "type": "prometheus",
        "uid": "${datasource}"
       },
       "description": "The L2 norm of what a worker holds back, as the RMS over workers. It should level off.",
       "fieldConfig": {
        "defaults": {
         "custom": {
          "axisSoftMin": 0
         },
         "unit": "short"
        },
        "overrides": []
       },
       "gridPos": {
        "h": 8,
        "w": 8,
        "x": 8,
        "y": 63
       },
       "id": 36,
       "options": {
        "legend": {
         "calcs": [],
         "displayMode": "list",
         "placement": "bottom",
         "showLegend": true
        },
        "tooltip": {
         "mode": "multi",
         "sort": "desc"
        }
       },
       "repeatDirection": "h",
       "targets": [
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "max(thresher_job_residual_norm{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\"})",
         "instant": false,
         "legendFormat": "norm",
         "range": true,
         "refId": "A"
        }
       ],
       "title": "Residual norm",
       "transparent": false,
       "type": "timeseries"
      },
      {
       "datasource": {
        "type": "prometheus",
        "uid": "${datasource}"
       },
       "description": "The magnitude from which a value is a candidate. dense and spardl have none.",
       "fieldConfig": {
        "defaults": {
         "custom": {
          "axisSoftMin": 0
         },
         "unit": "sci"
        },
        "overrides": []
       },
       "gridPos": {
        "h": 8,
        "w": 8,
        "x": 16,
        "y": 63
       },
       "id": 37,
       "options": {
        "legend": {
         "calcs": [],
         "displayMode": "list",
         "placement": "bottom",
         "showLegend": true
        },
        "tooltip": {
         "mode": "multi",
         "sort": "desc"
        }
       },
       "repeatDirection": "h",
       "targets": [
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "max(thresher_job_threshold{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\"})",
         "instant": false,
         "legendFormat": "threshold",
         "range": true,
         "refId": "A"
        }
       ],
       "title": "Threshold",
       "transparent": false,
       "type": "timeseries"
      },
      {
       "datasource": {
        "type": "prometheus",
        "uid": "${datasource}"
       },
       "description": "The share of an exchange's time during which the workers went on computing. If it falls short for replicas, raise their delay or their compression.",
       "fieldConfig": {
        "defaults": {
         "custom": {
          "axisSoftMin": 0
         },
         "unit": "percentunit"
        },
        "overrides": []
       },
       "gridPos": {
        "h": 8,
        "w": 12,
        "x": 0,
        "y": 71
       },
       "id": 38,
       "options": {
        "legend": {
         "calcs": [],
         "displayMode": "list",
         "placement": "bottom",
         "showLegend": true
        },
        "tooltip": {
         "mode": "multi",
         "sort": "desc"
        }
       },
       "repeatDirection": "h",
       "targets": [
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "sum(rate(thresher_job_hidden_seconds_total{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\"}[$__rate_interval])) / (sum(rate(thresher_job_hidden_seconds_total{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\"}[$__rate_interval])) + sum(rate(thresher_job_exposed_seconds_total{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\"}[$__rate_interval])) > 0)",
         "instant": false,
         "legendFormat": "hidden",
         "range": true,
         "refId": "A"
        }
       ],
       "title": "Exchange hidden",
       "transparent": false,
       "type": "timeseries"
      },
      {
       "datasource": {
        "type": "prometheus",
        "uid": "${datasource}"
       },
       "description": "For replicas that send updates: how far their weights are from the shared ones when a result comes, relative to the norm of those. It should follow the learning rate.",
       "fieldConfig": {
        "defaults": {
         "custom": {
          "axisSoftMin": 0
         },
         "noValue": "not replicas",
         "unit": "percentunit"
        },
        "overrides": []
       },
       "gridPos": {
        "h": 8,
        "w": 12,
        "x": 12,
        "y": 71
       },
       "id": 39,
       "options": {
        "legend": {
         "calcs": [],
         "displayMode": "list",
         "placement": "bottom",
         "showLegend": true
        },
        "tooltip": {
         "mode": "multi",
         "sort": "desc"
        }
       },
       "repeatDirection": "h",
       "targets": [
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "max(thresher_job_replica_distance_ratio{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\"})",
         "instant": false,
         "legendFormat": "distance",
         "range": true,
         "refId": "A"
        }
       ],
       "title": "Distance from the shared weights",
       "transparent": false,
       "type": "timeseries"
      },
      {
       "datasource": {
        "type": "prometheus",
        "uid": "${datasource}"
       },
       "description": "Values at or above the threshold, for up to 64 partitions. dense and spardl have none.",
       "fieldConfig": {
        "defaults": {
         "custom": {
          "axisSoftMin": 0
         },
         "unit": "short"
        },
        "overrides": []
       },
       "gridPos": {
        "h": 8,
        "w": 8,
        "x": 0,
        "y": 79
       },
       "id": 40,
       "options": {
        "legend": {
         "calcs": [],
         "displayMode": "list",
         "placement": "bottom",
         "showLegend": true
        },
        "tooltip": {
         "mode": "multi",
         "sort": "desc"
        }
       },
       "repeatDirection": "h",
       "targets": [
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "max by (partition) (thresher_job_partition_load{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\"})",
         "instant": false,
         "legendFormat": "{{partition}}",
         "range": true,
         "refId": "A"
        }
       ],
       "title": "Load by partition",
       "transparent": false,
       "type": "timeseries"
      },
      {
       "datasource": {
        "type": "prometheus",
        "uid": "${datasource}"
       },
       "description": "Where in the vector each partition starts. Boundaries move to even the load.",
       "fieldConfig": {
        "defaults": {
         "custom": {
          "axisSoftMin": 0
         },
         "max": 1,
         "unit": "percentunit"
        },
        "overrides": []
       },
       "gridPos": {
        "h": 8,
        "w": 8,
        "x": 8,
        "y": 79
       },
       "id": 41,
       "options": {
        "legend": {
         "calcs": [],
         "displayMode": "list",
         "placement": "bottom",
         "showLegend": true
        },
        "tooltip": {
         "mode": "multi",
         "sort": "desc"
        }
       },
       "repeatDirection": "h",
       "targets": [
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "max by (partition) (thresher_job_partition_start{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\"}) / on () group_left max(thresher_job_vector_values{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\"})",
         "instant": false,
         "legendFormat": "{{partition}}",
         "range": true,
         "refId": "A"
        }
       ],
       "title": "Partition boundaries",
       "transparent": false,
       "type": "timeseries"
      },
      {
       "datasource": {
        "type": "prometheus",
        "uid": "${datasource}"
       },
       "description": "The heaviest partition's load over the mean. 1 is even.",
       "fieldConfig": {
        "defaults": {
         "custom": {
          "axisSoftMin": 1
         },
         "unit": "short"
        },
        "overrides": []
       },
       "gridPos": {
        "h": 8,
        "w": 8,
        "x": 16,
        "y": 79
       },
       "id": 42,
       "options": {
        "legend": {
         "calcs": [],
         "displayMode": "list",
         "placement": "bottom",
         "showLegend": true
        },
        "tooltip": {
         "mode": "multi",
         "sort": "desc"
        }
       },
       "repeatDirection": "h",
       "targets": [
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "max(thresher_job_partition_imbalance_ratio{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\"})",
         "instant": false,
         "legendFormat": "heaviest / mean",
         "range": true,
         "refId": "A"
        }
       ],
       "title": "Imbalance",
       "transparent": false,
       "type": "timeseries"
      },
      {
       "datasource": {
        "type": "prometheus",
        "uid": "${datasource}"
       },
       "description": "A worker is several ranks where a node is one worker.",
       "fieldConfig": {
        "defaults": {
         "thresholds": {
          "mode": "absolute",
          "steps": [
           {
            "color": "text",
            "value": null
           }
          ]
         },
         "unit": "short"
        },
        "overrides": []
       },
       "gridPos": {
        "h": 4,
        "w": 24,
        "x": 0,
        "y": 87
       },
       "id": 43,
       "options": {
        "colorMode": "value",
        "graphMode": "none",
        "justifyMode": "auto",
        "orientation": "auto",
        "percentChangeColorMode": "standard",
        "reduceOptions": {
         "calcs": [
          "lastNotNull"
         ]
        },
        "showPercentChange": false,
        "textMode": "value_and_name",
        "wideLayout": true
       },
       "repeatDirection": "h",
       "targets": [
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "max(thresher_job_workers{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\"})",
         "instant": true,
         "legendFormat": "workers",
         "range": false,
         "refId": "A"
        },
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "max(thresher_job_slices{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\"})",
         "instant": true,
         "legendFormat": "ranks in a worker",
         "range": false,
         "refId": "B"
        },
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "max(thresher_job_vector_values{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\"})",
         "instant": true,
         "legendFormat": "values",
         "range": false,
         "refId": "C"
        }
       ],
       "title": "Size",
       "transparent": false,
       "type": "stat"
      },
      {
       "collapsed": false,
       "gridPos": {
        "h": 1,
        "w": 24,
        "x": 0,
        "y": 91
       },
       "id": 44,
       "panels": [],
       "title": "Shards",
       "type": "row"
      },
      {
       "datasource": {
        "type": "prometheus",
        "uid": "${datasource}"
       },
       "description": "This job's, in both directions. Shards should be about level.",
       "fieldConfig": {
        "defaults": {
         "custom": {
          "axisSoftMin": 0
         },
         "unit": "Bps"
        },
        "overrides": []
       },
       "gridPos": {
        "h": 8,
        "w": 8,
        "x": 0,
        "y": 92
       },
       "id": 45,
       "options": {
        "legend": {
         "calcs": [],
         "displayMode": "list",
         "placement": "bottom",
         "showLegend": true
        },
        "tooltip": {
         "mode": "multi",
         "sort": "desc"
        }
       },
       "repeatDirection": "h",
       "targets": [
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "(sum by (shard) (rate(thresher_job_received_bytes_total{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\", shard=~\"$shard\"}[$__rate_interval])) + sum by (shard) (rate(thresher_job_sent_bytes_total{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\", shard=~\"$shard\"}[$__rate_interval])))",
         "instant": false,
         "legendFormat": "{{shard}}",
         "range": true,
         "refId": "A"
        }
       ],
       "title": "Traffic by shard",
       "transparent": false,
       "type": "timeseries"
      },
      {
       "datasource": {
        "type": "prometheus",
        "uid": "${datasource}"
       },
       "description": "The 99th percentile of the time from a round's first message to its last.",
       "fieldConfig": {
        "defaults": {
         "custom": {
          "axisSoftMin": 0
         },
         "unit": "s"
        },
        "overrides": []
       },
       "gridPos": {
        "h": 8,
        "w": 8,
        "x": 8,
        "y": 92
       },
       "id": 46,
       "options": {
        "legend": {
         "calcs": [],
         "displayMode": "list",
         "placement": "bottom",
         "showLegend": true
        },
        "tooltip": {
         "mode": "multi",
         "sort": "desc"
        }
       },
       "repeatDirection": "h",
       "targets": [
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "histogram_quantile(0.99, sum by (shard, le) (rate(thresher_job_round_duration_seconds_bucket{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\", shard=~\"$shard\"}[$__rate_interval])))",
         "instant": false,
         "legendFormat": "{{shard}}",
         "range": true,
         "refId": "A"
        }
       ],
       "title": "Round duration by shard",
       "transparent": false,
       "type": "timeseries"
      },
      {
       "datasource": {
        "type": "prometheus",
        "uid": "${datasource}"
       },
       "description": "Workers resend after a broken connection or a shard's restart.",
       "fieldConfig": {
        "defaults": {
         "custom": {
          "axisSoftMin": 0
         },
         "unit": "ops"
        },
        "overrides": []
       },
       "gridPos": {
        "h": 8,
        "w": 8,
        "x": 16,
        "y": 92
       },
       "id": 47,
       "options": {
        "legend": {
         "calcs": [],
         "displayMode": "list",
         "placement": "bottom",
         "showLegend": true
        },
        "tooltip": {
         "mode": "multi",
         "sort": "desc"
        }
       },
       "repeatDirection": "h",
       "targets": [
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "sum by (shard) (rate(thresher_job_resent_messages_total{job_name=\"$job\", namespace=~\"$namespace\", client=~\"$client\", shard=~\"$shard\"}[$__rate_interval]))",
         "instant": false,
         "legendFormat": "{{shard}}",
         "range": true,
         "refId": "A"
        }
       ],
       "title": "Resent messages by shard",
       "transparent": false,
       "type": "timeseries"
      }
     ],
     "refresh": "30s",
     "schemaVersion": 42,
     "tags": [
      "thresher"
     ],
     "templating": {
      "list": [
       {
        "allowCustomValue": true,
        "auto": false,
        "auto_count": 30,
        "auto_min": "10s",
        "includeAll": false,
        "label": "Data source",
        "multi": false,
        "name": "datasource",
        "query": "prometheus",
        "skipUrlSync": false,
        "type": "datasource"
       },
       {
        "allowCustomValue": true,
        "auto": false,
        "auto_count": 30,
        "auto_min": "10s",
        "datasource": {
         "type": "prometheus",
         "uid": "${datasource}"
        },
        "description": "The job's name.",
        "includeAll": false,
        "label": "Job",
        "multi": false,
        "name": "job",
        "query": "label_values({__name__=~\"thresher_job_workers|thresher_kept_step\"}, job_name)",
        "refresh": 2,
        "skipUrlSync": false,
        "sort": 7,
        "type": "query"
       },
       {
        "allValue": ".*",
        "allowCustomValue": true,
        "auto": false,
        "auto_count": 30,
        "auto_min": "10s",
        "current": {
         "text": "All",
         "value": "$__all"
        },
        "datasource": {
         "type": "prometheus",
         "uid": "${datasource}"
        },
        "description": "Tells jobs of one name apart.",
        "includeAll": true,
        "label": "Namespace",
        "multi": true,
        "name": "namespace",
        "query": "label_values(thresher_job_received_bytes_total{job_name=\"$job\"}, namespace)",
        "refresh": 2,
        "skipUrlSync": false,
        "sort": 7,
        "type": "query"
       },
       {
        "allValue": ".*",
        "allowCustomValue": true,
        "auto": false,
        "auto_count": 30,
        "auto_min": "10s",
        "current": {
         "text": "All",
         "value": "$__all"
        },
        "datasource": {
         "type": "prometheus",
         "uid": "${datasource}"
        },
        "description": "Tells jobs of one name apart, by their key.",
        "includeAll": true,
        "label": "Client",
        "multi": true,
        "name": "client",
        "query": "label_values(thresher_job_received_bytes_total{job_name=\"$job\"}, client)",
        "refresh": 2,
        "skipUrlSync": false,
        "sort": 7,
        "type": "query"
       },
       {
        "allValue": ".*",
        "allowCustomValue": true,
        "auto": false,
        "auto_count": 30,
        "auto_min": "10s",
        "current": {
         "text": "All",
         "value": "$__all"
        },
        "datasource": {
         "type": "prometheus",
         "uid": "${datasource}"
        },
        "description": "Applies to the last section only.",
        "includeAll": true,
        "label": "Shard",
        "multi": true,
        "name": "shard",
        "query": "label_values(thresher_job_received_bytes_total{job_name=\"$job\"}, shard)",
        "refresh": 2,
        "skipUrlSync": false,
        "sort": 7,
        "type": "query"
       }
      ]
     },
     "time": {
      "from": "now-30m",
      "to": "now"
     },
     "timezone": "browser",
     "title": "thresher / job",
     "uid": "thresher-job"
    }
---
# Source: thresher/templates/monitoring.yaml
apiVersion: v1
kind: ConfigMap
metadata:
  name: thresher-dashboard-fleet
  labels:
    app.kubernetes.io/instance: thresher
    app.kubernetes.io/name: thresher
    grafana_dashboard: "1"
data:
  thresher-fleet.json: |
    {
     "annotations": {},
     "description": "Every job in a line, and the health and load of the shards.",
     "editable": true,
     "fiscalYearStartMonth": 0,
     "graphTooltip": 1,
     "links": [
      {
       "asDropdown": false,
       "icon": "",
       "includeVars": false,
       "keepTime": true,
       "tags": [
        "thresher"
       ],
       "targetBlank": false,
       "title": "thresher",
       "tooltip": "",
       "type": "dashboards"
      }
     ],
     "panels": [
      {
       "collapsed": false,
       "gridPos": {
        "h": 1,
        "w": 24,
        "x": 0,
        "y": 0
       },
       "id": 1,
       "panels": [],
       "title": "At a glance",
       "type": "row"
      },
      {
       "datasource": {
        "type": "prometheus",
        "uid": "${datasource}"
       },
       "description": "Without embedded ones.",
       "fieldConfig": {
        "defaults": {
         "noValue": "0",
         "thresholds": {
          "mode": "absolute",
          "steps": [
           {
            "color": "text",
            "value": null
           }
          ]
         },
         "unit": "short"
        },
        "overrides": []
       },
       "gridPos": {
        "h": 4,
        "w": 4,
        "x": 0,
        "y": 1
       },
       "id": 2,
       "options": {
        "colorMode": "value",
        "graphMode": "none",
        "justifyMode": "auto",
        "orientation": "auto",
        "percentChangeColorMode": "standard",
        "reduceOptions": {
         "calcs": [
          "lastNotNull"
         ]
        },
        "showPercentChange": false,
        "textMode": "value",
        "wideLayout": true
       },
       "repeatDirection": "h",
       "targets": [
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "sum(max by (namespace, shard) (up{service=\"thresher\", namespace=~\"$namespace\", shard=~\"$shard\"}))",
         "instant": true,
         "legendFormat": "",
         "range": false,
         "refId": "A"
        }
       ],
       "title": "Shards up",
       "transparent": false,
       "type": "stat"
      },
      {
       "datasource": {
        "type": "prometheus",
        "uid": "${datasource}"
       },
       "description": "Standing shards that Prometheus knows of and cannot scrape.",
       "fieldConfig": {
        "defaults": {
         "noValue": "0",
         "thresholds": {
          "mode": "absolute",
          "steps": [
           {
            "color": "green",
            "value": null
           },
           {
            "color": "red",
            "value": 1
           }
          ]
         },
         "unit": "short"
        },
        "overrides": []
       },
       "gridPos": {
        "h": 4,
        "w": 4,
        "x": 4,
        "y": 1
       },
       "id": 3,
       "options": {
        "colorMode": "value",
        "graphMode": "none",
        "justifyMode": "auto",
        "orientation": "auto",
        "percentChangeColorMode": "standard",
        "reduceOptions": {
         "calcs": [
          "lastNotNull"
         ]
        },
        "showPercentChange": false,
        "textMode": "value",
        "wideLayout": true
       },
       "repeatDirection": "h",
       "targets": [
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "sum(1 - max by (namespace, shard) (up{service=\"thresher\", namespace=~\"$namespace\", shard=~\"$shard\"}))",
         "instant": true,
         "legendFormat": "",
         "range": false,
         "refId": "A"
        }
       ],
       "title": "Shards down",
       "transparent": false,
       "type": "stat"
      },
      {
       "datasource": {
        "type": "prometheus",
        "uid": "${datasource}"
       },
       "description": "Each counts once, however many shards it uses.",
       "fieldConfig": {
        "defaults": {
         "noValue": "0",
         "thresholds": {
          "mode": "absolute",
          "steps": [
           {
            "color": "text",
            "value": null
           }
          ]
         },
         "unit": "short"
        },
        "overrides": []
       },
       "gridPos": {
        "h": 4,
        "w": 4,
        "x": 8,
        "y": 1
       },
       "id": 4,
       "options": {
        "colorMode": "value",
        "graphMode": "none",
        "justifyMode": "auto",
        "orientation": "auto",
        "percentChangeColorMode": "standard",
        "reduceOptions": {
         "calcs": [
          "lastNotNull"
         ]
        },
        "showPercentChange": false,
        "textMode": "value",
        "wideLayout": true
       },
       "repeatDirection": "h",
       "targets": [
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "count(max by (namespace, client, job_name) (thresher_job_workers{namespace=~\"$namespace\", job_name=~\"$job\"}))",
         "instant": true,
         "legendFormat": "",
         "range": false,
         "refId": "A"
        }
       ],
       "title": "Jobs",
       "transparent": false,
       "type": "stat"
      },
      {
       "datasource": {
        "type": "prometheus",
        "uid": "${datasource}"
       },
       "description": "Of all jobs.",
       "fieldConfig": {
        "defaults": {
         "noValue": "0",
         "thresholds": {
          "mode": "absolute",
          "steps": [
           {
            "color": "text",
            "value": null
           }
          ]
         },
         "unit": "short"
        },
        "overrides": []
       },
       "gridPos": {
        "h": 4,
        "w": 4,
        "x": 12,
        "y": 1
       },
       "id": 5,
       "options": {
        "colorMode": "value",
        "graphMode": "none",
        "justifyMode": "auto",
        "orientation": "auto",
        "percentChangeColorMode": "standard",
        "reduceOptions": {
         "calcs": [
          "lastNotNull"
         ]
        },
        "showPercentChange": false,
        "textMode": "value",
        "wideLayout": true
       },
       "repeatDirection": "h",
       "targets": [
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "sum(max by (namespace, client, job_name) (thresher_job_workers{namespace=~\"$namespace\", job_name=~\"$job\"}))",
         "instant": true,
         "legendFormat": "",
         "range": false,
         "refId": "A"
        }
       ],
       "title": "Workers",
       "transparent": false,
       "type": "stat"
      },
      {
       "datasource": {
        "type": "prometheus",
        "uid": "${datasource}"
       },
       "description": "Of all jobs, in both directions.",
       "fieldConfig": {
        "defaults": {
         "thresholds": {
          "mode": "absolute",
          "steps": [
           {
            "color": "text",
            "value": null
           }
          ]
         },
         "unit": "Bps"
        },
        "overrides": []
       },
       "gridPos": {
        "h": 4,
        "w": 4,
        "x": 16,
        "y": 1
       },
       "id": 6,
       "options": {
        "colorMode": "value",
        "graphMode": "none",
        "justifyMode": "auto",
        "orientation": "auto",
        "percentChangeColorMode": "standard",
        "reduceOptions": {
         "calcs": [
          "lastNotNull"
         ]
        },
        "showPercentChange": false,
        "textMode": "value",
        "wideLayout": true
       },
       "repeatDirection": "h",
       "targets": [
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "(sum(rate(thresher_job_received_bytes_total{namespace=~\"$namespace\", job_name=~\"$job\"}[$__rate_interval])) + sum(rate(thresher_job_sent_bytes_total{namespace=~\"$namespace\", job_name=~\"$job\"}[$__rate_interval])))",
         "instant": true,
         "legendFormat": "",
         "range": false,
         "refId": "A"
        }
       ],
       "title": "Traffic",
       "transparent": false,
       "type": "stat"
      },
      {
       "datasource": {
        "type": "prometheus",
        "uid": "${datasource}"
       },
       "description": "Of all jobs, against dense fp32 through the same shards.",
       "fieldConfig": {
        "defaults": {
         "decimals": 1,
         "thresholds": {
          "mode": "absolute",
          "steps": [
           {
            "color": "text",
            "value": null
           }
          ]
         },
         "unit": "percentunit"
        },
        "overrides": []
       },
       "gridPos": {
        "h": 4,
        "w": 4,
        "x": 20,
        "y": 1
       },
       "id": 7,
       "options": {
        "colorMode": "value",
        "graphMode": "none",
        "justifyMode": "auto",
        "orientation": "auto",
        "percentChangeColorMode": "standard",
        "reduceOptions": {
         "calcs": [
          "lastNotNull"
         ]
        },
        "showPercentChange": false,
        "textMode": "value",
        "wideLayout": true
       },
       "repeatDirection": "h",
       "targets": [
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "1 - (sum(rate(thresher_job_received_bytes_total{namespace=~\"$namespace\", job_name=~\"$job\"}[$__rate_interval])) + sum(rate(thresher_job_sent_bytes_total{namespace=~\"$namespace\", job_name=~\"$job\"}[$__rate_interval]))) / (2 * sum(rate(thresher_job_dense_bytes_total{namespace=~\"$namespace\", job_name=~\"$job\"}[$__rate_interval])) > 0)",
         "instant": true,
         "legendFormat": "",
         "range": false,
         "refId": "A"
        }
       ],
       "title": "Traffic saved",
       "transparent": false,
       "type": "stat"
      },
      {
       "collapsed": false,
       "gridPos": {
        "h": 1,
        "w": 24,
        "x": 0,
        "y": 5
       },
       "id": 8,
       "panels": [],
       "title": "Jobs",
       "type": "row"
      },
      {
       "datasource": {
        "type": "prometheus",
        "uid": "${datasource}"
       },
       "description": "A name leads to the job's dashboard.",
       "fieldConfig": {
        "defaults": {
         "custom": {
          "align": "auto",
          "inspect": false
         }
        },
        "overrides": [
         {
          "matcher": {
           "id": "byName",
           "options": "Value #A"
          },
          "properties": [
           {
            "id": "displayName",
            "value": "Workers"
           },
           {
            "id": "unit",
            "value": "short"
           },
           {
            "id": "thresholds",
            "value": {
             "mode": "absolute",
             "steps": [
              {
               "color": "text",
               "value": null
              }
             ]
            }
           },
           {
            "id": "custom.cellOptions",
            "value": {
             "type": "color-text"
            }
           }
          ]
         },
         {
          "matcher": {
           "id": "byName",
           "options": "Value #B"
          },
          "properties": [
           {
            "id": "displayName",
            "value": "Steps per second"
           },
           {
            "id": "unit",
            "value": "short"
           },
           {
            "id": "thresholds",
            "value": {
             "mode": "absolute",
             "steps": [
              {
               "color": "text",
               "value": null
              }
             ]
            }
           },
           {
            "id": "custom.cellOptions",
            "value": {
             "type": "color-text"
            }
           }
          ]
         },
         {
          "matcher": {
           "id": "byName",
           "options": "Value #C"
          },
          "properties": [
           {
            "id": "displayName",
            "value": "Density"
           },
           {
            "id": "unit",
            "value": "percentunit"
           },
           {
            "id": "thresholds",
            "value": {
             "mode": "absolute",
             "steps": [
              {
               "color": "text",
               "value": null
              }
             ]
            }
           },
           {
            "id": "custom.cellOptions",
            "value": {
             "type": "color-text"
            }
           }
          ]
         },
         {
          "matcher": {
           "id": "byName",
           "options": "Value #D"
          },
          "properties": [
           {
            "id": "displayName",
            "value": "Against target"
           },
           {
            "id": "unit",
            "value": "percentunit"
           },
           {
            "id": "thresholds",
            "value": {
             "mode": "absolute",
             "steps": [
              {
               "color": "red",
               "value": null
              },
              {
               "color": "orange",
               "value": 0.75
              },
              {
               "color": "green",
               "value": 0.9
              },
              {
               "color": "orange",
               "value": 1.1
              },
              {
               "color": "red",
               "value": 1.25
              }
             ]
            }
           },
           {
            "id": "custom.cellOptions",
            "value": {
             "type": "color-text"
            }
           }
          ]
         },
         {
          "matcher": {
           "id": "byName",
           "options": "Value #E"
          },
          "properties": [
           {
            "id": "displayName",
            "value": "Traffic saved"
           },
           {
            "id": "unit",
            "value": "percentunit"
           },
           {
            "id": "thresholds",
            "value": {
             "mode": "absolute",
             "steps": [
              {
               "color": "text",
               "value": null
              }
             ]
            }
           },
           {
            "id": "custom.cellOptions",
            "value": {
             "type": "color-text"
            }
           }
          ]
         },
         {
          "matcher": {
           "id": "byName",
           "options": "Value #F"
          },
          "properties": [
           {
            "id": "displayName",
            "value": "Lost to straggler"
           },
           {
            "id": "unit",
            "value": "percentunit"
           },
           {
            "id": "thresholds",
            "value": {
             "mode": "absolute",
             "steps": [
              {
               "color": "green",
               "value": null
              },
              {
               "color": "orange",
               "value": 0.1
              },
              {
               "color": "red",
               "value": 0.2
              }
             ]
            }
           },
           {
            "id": "custom.cellOptions",
            "value": {
             "type": "color-text"
            }
           }
          ]
         },
         {
          "matcher": {
           "id": "byName",
           "options": "Value #G"
          },
          "properties": [
           {
            "id": "displayName",
            "value": "Waiting"
           },
           {
            "id": "unit",
            "value": "s"
           },
           {
            "id": "thresholds",
            "value": {
             "mode": "absolute",
             "steps": [
              {
               "color": "green",
               "value": null
              },
              {
               "color": "orange",
               "value": 1
              },
              {
               "color": "red",
               "value": 120
              }
             ]
            }
           },
           {
            "id": "custom.cellOptions",
            "value": {
             "type": "color-text"
            }
           }
          ]
         },
         {
          "matcher": {
           "id": "byName",
           "options": "job_name"
          },
          "properties": [
           {
            "id": "links",
            "value": [
             {
              "title": "Open this job",
              "url": "/d/thresher-job?var-job=${__value.text:percentencode}&${datasource:queryparam}&${__url_time_range}"
             }
            ]
           }
          ]
         }
        ]
       },
       "gridPos": {
        "h": 8,
        "w": 24,
        "x": 0,
        "y": 6
       },
       "id": 9,
       "options": {
        "cellHeight": "sm",
        "footer": {
         "countRows": false,
         "reducer": [],
         "show": false
        },
        "frameIndex": 0,
        "showHeader": true,
        "showTypeIcons": false
       },
       "repeatDirection": "h",
       "targets": [
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "max by (namespace, client, job_name) (thresher_job_workers{namespace=~\"$namespace\", job_name=~\"$job\"})",
         "format": "table",
         "instant": true,
         "legendFormat": "Workers",
         "range": false,
         "refId": "A"
        },
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "sum by (namespace, client, job_name) (rate(thresher_job_steps_total{namespace=~\"$namespace\", job_name=~\"$job\"}[$__rate_interval]))",
         "format": "table",
         "instant": true,
         "legendFormat": "Steps per second",
         "range": false,
         "refId": "B"
        },
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "sum by (namespace, client, job_name) (rate(thresher_job_selected_values_total{namespace=~\"$namespace\", job_name=~\"$job\"}[$__rate_interval])) / sum by (namespace, client, job_name) (rate(thresher_job_offered_values_total{namespace=~\"$namespace\", job_name=~\"$job\"}[$__rate_interval]))",
         "format": "table",
         "instant": true,
         "legendFormat": "Density",
         "range": false,
         "refId": "C"
        },
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "sum by (namespace, client, job_name) (rate(thresher_job_selected_values_total{namespace=~\"$namespace\", job_name=~\"$job\"}[$__rate_interval])) / sum by (namespace, client, job_name) (rate(thresher_job_offered_values_total{namespace=~\"$namespace\", job_name=~\"$job\"}[$__rate_interval])) / max by (namespace, client, job_name) (avg_over_time(thresher_job_target_density_ratio{namespace=~\"$namespace\", job_name=~\"$job\"}[$__rate_interval]))",
         "format": "table",
         "instant": true,
         "legendFormat": "Against target",
         "range": false,
         "refId": "D"
        },
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "1 - (sum by (namespace, client, job_name) (rate(thresher_job_received_bytes_total{namespace=~\"$namespace\", job_name=~\"$job\"}[$__rate_interval])) + sum by (namespace, client, job_name) (rate(thresher_job_sent_bytes_total{namespace=~\"$namespace\", job_name=~\"$job\"}[$__rate_interval]))) / (2 * sum by (namespace, client, job_name) (rate(thresher_job_dense_bytes_total{namespace=~\"$namespace\", job_name=~\"$job\"}[$__rate_interval])) > 0)",
         "format": "table",
         "instant": true,
         "legendFormat": "Traffic saved",
         "range": false,
         "refId": "E"
        },
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "max by (namespace, client, job_name) (sum by (namespace, client, job_name, rank) (rate(thresher_job_rank_lag_seconds_total{namespace=~\"$namespace\", job_name=~\"$job\"}[$__rate_interval])))",
         "format": "table",
         "instant": true,
         "legendFormat": "Lost to straggler",
         "range": false,
         "refId": "F"
        },
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "max by (namespace, client, job_name) (thresher_job_waiting_seconds{namespace=~\"$namespace\", job_name=~\"$job\"})",
         "format": "table",
         "instant": true,
         "legendFormat": "Waiting",
         "range": false,
         "refId": "G"
        }
       ],
       "title": "Running jobs",
       "transformations": [
        {
         "id": "merge",
         "options": {}
        },
        {
         "id": "organize",
         "options": {
          "excludeByName": {
           "Time": true
          }
         }
        }
       ],
       "transparent": false,
       "type": "table"
      },
      {
       "datasource": {
        "type": "prometheus",
        "uid": "${datasource}"
       },
       "description": "100% is on target.",
       "fieldConfig": {
        "defaults": {
         "custom": {
          "axisSoftMin": 0
         },
         "unit": "percentunit"
        },
        "overrides": []
       },
       "gridPos": {
        "h": 8,
        "w": 8,
        "x": 0,
        "y": 14
       },
       "id": 10,
       "options": {
        "legend": {
         "calcs": [],
         "displayMode": "list",
         "placement": "bottom",
         "showLegend": true
        },
        "tooltip": {
         "mode": "multi",
         "sort": "desc"
        }
       },
       "repeatDirection": "h",
       "targets": [
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "sum by (namespace, client, job_name) (rate(thresher_job_selected_values_total{namespace=~\"$namespace\", job_name=~\"$job\"}[$__rate_interval])) / sum by (namespace, client, job_name) (rate(thresher_job_offered_values_total{namespace=~\"$namespace\", job_name=~\"$job\"}[$__rate_interval])) / max by (namespace, client, job_name) (avg_over_time(thresher_job_target_density_ratio{namespace=~\"$namespace\", job_name=~\"$job\"}[$__rate_interval]))",
         "instant": false,
         "legendFormat": "{{job_name}}",
         "range": true,
         "refId": "A"
        }
       ],
       "title": "Density against target",
       "transparent": false,
       "type": "timeseries"
      },
      {
       "datasource": {
        "type": "prometheus",
        "uid": "${datasource}"
       },
       "description": "In both directions, over all shards.",
       "fieldConfig": {
        "defaults": {
         "custom": {
          "axisSoftMin": 0
         },
         "unit": "Bps"
        },
        "overrides": []
       },
       "gridPos": {
        "h": 8,
        "w": 8,
        "x": 8,
        "y": 14
       },
       "id": 11,
       "options": {
        "legend": {
         "calcs": [],
         "displayMode": "list",
         "placement": "bottom",
         "showLegend": true
        },
        "tooltip": {
         "mode": "multi",
         "sort": "desc"
        }
       },
       "repeatDirection": "h",
       "targets": [
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "(sum by (namespace, client, job_name) (rate(thresher_job_received_bytes_total{namespace=~\"$namespace\", job_name=~\"$job\"}[$__rate_interval])) + sum by (namespace, client, job_name) (rate(thresher_job_sent_bytes_total{namespace=~\"$namespace\", job_name=~\"$job\"}[$__rate_interval])))",
         "instant": false,
         "legendFormat": "{{job_name}}",
         "range": true,
         "refId": "A"
        }
       ],
       "title": "Traffic by job",
       "transparent": false,
       "type": "timeseries"
      },
      {
       "datasource": {
        "type": "prometheus",
        "uid": "${datasource}"
       },
       "description": "Ranks to which a job loses more than a tenth of its wall time.",
       "fieldConfig": {
        "defaults": {
         "custom": {
          "axisSoftMin": 0
         },
         "noValue": "none",
         "unit": "percentunit"
        },
        "overrides": []
       },
       "gridPos": {
        "h": 8,
        "w": 8,
        "x": 16,
        "y": 14
       },
       "id": 12,
       "options": {
        "legend": {
         "calcs": [],
         "displayMode": "list",
         "placement": "bottom",
         "showLegend": true
        },
        "tooltip": {
         "mode": "multi",
         "sort": "desc"
        }
       },
       "repeatDirection": "h",
       "targets": [
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "sum by (namespace, client, job_name, rank) (rate(thresher_job_rank_lag_seconds_total{namespace=~\"$namespace\", job_name=~\"$job\"}[$__rate_interval])) > 0.1",
         "instant": false,
         "legendFormat": "{{job_name}}, rank {{rank}}",
         "range": true,
         "refId": "A"
        }
       ],
       "title": "Stragglers",
       "transparent": false,
       "type": "timeseries"
      },
      {
       "collapsed": false,
       "gridPos": {
        "h": 1,
        "w": 24,
        "x": 0,
        "y": 22
       },
       "id": 13,
       "panels": [],
       "title": "Shards",
       "type": "row"
      },
      {
       "datasource": {
        "type": "prometheus",
        "uid": "${datasource}"
       },
       "description": "Compare each direction with the shard's link.",
       "fieldConfig": {
        "defaults": {
         "custom": {
          "axisSoftMin": 0
         },
         "unit": "Bps"
        },
        "overrides": []
       },
       "gridPos": {
        "h": 8,
        "w": 8,
        "x": 0,
        "y": 23
       },
       "id": 14,
       "options": {
        "legend": {
         "calcs": [],
         "displayMode": "list",
         "placement": "bottom",
         "showLegend": true
        },
        "tooltip": {
         "mode": "multi",
         "sort": "desc"
        }
       },
       "repeatDirection": "h",
       "targets": [
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "sum by (namespace, shard) (rate(thresher_received_bytes_total{namespace=~\"$namespace\", shard=~\"$shard\"}[$__rate_interval]))",
         "instant": false,
         "legendFormat": "{{shard}} in",
         "range": true,
         "refId": "A"
        },
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "sum by (namespace, shard) (rate(thresher_sent_bytes_total{namespace=~\"$namespace\", shard=~\"$shard\"}[$__rate_interval]))",
         "instant": false,
         "legendFormat": "{{shard}} out",
         "range": true,
         "refId": "B"
        }
       ],
       "title": "Traffic by shard",
       "transparent": false,
       "type": "timeseries"
      },
      {
       "datasource": {
        "type": "prometheus",
        "uid": "${datasource}"
       },
       "description": "A shard has one loop. Near 100%, jobs queue for it and need more shards.",
       "fieldConfig": {
        "defaults": {
         "custom": {
          "axisSoftMin": 0
         },
         "unit": "percentunit"
        },
        "overrides": []
       },
       "gridPos": {
        "h": 8,
        "w": 8,
        "x": 8,
        "y": 23
       },
       "id": 15,
       "options": {
        "legend": {
         "calcs": [],
         "displayMode": "list",
         "placement": "bottom",
         "showLegend": true
        },
        "tooltip": {
         "mode": "multi",
         "sort": "desc"
        }
       },
       "repeatDirection": "h",
       "targets": [
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "sum by (namespace, shard) (rate(thresher_busy_seconds_total{namespace=~\"$namespace\", shard=~\"$shard\"}[$__rate_interval]))",
         "instant": false,
         "legendFormat": "{{shard}}",
         "range": true,
         "refId": "A"
        }
       ],
       "title": "Event loop utilisation",
       "transparent": false,
       "type": "timeseries"
      },
      {
       "datasource": {
        "type": "prometheus",
        "uid": "${datasource}"
       },
       "description": "The 99th percentile of the time from a round's first message to its last.",
       "fieldConfig": {
        "defaults": {
         "custom": {
          "axisSoftMin": 0
         },
         "unit": "s"
        },
        "overrides": []
       },
       "gridPos": {
        "h": 8,
        "w": 8,
        "x": 16,
        "y": 23
       },
       "id": 16,
       "options": {
        "legend": {
         "calcs": [],
         "displayMode": "list",
         "placement": "bottom",
         "showLegend": true
        },
        "tooltip": {
         "mode": "multi",
         "sort": "desc"
        }
       },
       "repeatDirection": "h",
       "targets": [
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "histogram_quantile(0.99, sum by (namespace, shard, le) (rate(thresher_round_duration_seconds_bucket{namespace=~\"$namespace\", shard=~\"$shard\"}[$__rate_interval])))",
         "instant": false,
         "legendFormat": "{{shard}}",
         "range": true,
         "refId": "A"
        }
       ],
       "title": "Round duration",
       "transparent": false,
       "type": "timeseries"
      },
      {
       "datasource": {
        "type": "prometheus",
        "uid": "${datasource}"
       },
       "description": "Cores in use. An embedded shard's figure includes its rank's training.",
       "fieldConfig": {
        "defaults": {
         "custom": {
          "axisSoftMin": 0
         },
         "unit": "short"
        },
        "overrides": []
       },
       "gridPos": {
        "h": 8,
        "w": 8,
        "x": 0,
        "y": 31
       },
       "id": 17,
       "options": {
        "legend": {
         "calcs": [],
         "displayMode": "list",
         "placement": "bottom",
         "showLegend": true
        },
        "tooltip": {
         "mode": "multi",
         "sort": "desc"
        }
       },
       "repeatDirection": "h",
       "targets": [
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "sum by (namespace, shard) (rate(thresher_cpu_seconds_total{namespace=~\"$namespace\", shard=~\"$shard\"}[$__rate_interval]))",
         "instant": false,
         "legendFormat": "{{shard}}",
         "range": true,
         "refId": "A"
        }
       ],
       "title": "Processor",
       "transparent": false,
       "type": "timeseries"
      },
      {
       "datasource": {
        "type": "prometheus",
        "uid": "${datasource}"
       },
       "description": "Resident. An embedded shard's figure includes its rank's training.",
       "fieldConfig": {
        "defaults": {
         "custom": {
          "axisSoftMin": 0
         },
         "unit": "bytes"
        },
        "overrides": []
       },
       "gridPos": {
        "h": 8,
        "w": 8,
        "x": 8,
        "y": 31
       },
       "id": 18,
       "options": {
        "legend": {
         "calcs": [],
         "displayMode": "list",
         "placement": "bottom",
         "showLegend": true
        },
        "tooltip": {
         "mode": "multi",
         "sort": "desc"
        }
       },
       "repeatDirection": "h",
       "targets": [
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "max by (namespace, shard) (thresher_resident_memory_bytes{namespace=~\"$namespace\", shard=~\"$shard\"})",
         "instant": false,
         "legendFormat": "{{shard}}",
         "range": true,
         "refId": "A"
        }
       ],
       "title": "Memory",
       "transparent": false,
       "type": "timeseries"
      },
      {
       "datasource": {
        "type": "prometheus",
        "uid": "${datasource}"
       },
       "description": "Of --max-buffered-bytes. A full shard refuses new jobs.",
       "fieldConfig": {
        "defaults": {
         "custom": {
          "axisSoftMin": 0
         },
         "unit": "percentunit"
        },
        "overrides": []
       },
       "gridPos": {
        "h": 8,
        "w": 8,
        "x": 16,
        "y": 31
       },
       "id": 19,
       "options": {
        "legend": {
         "calcs": [],
         "displayMode": "list",
         "placement": "bottom",
         "showLegend": true
        },
        "tooltip": {
         "mode": "multi",
         "sort": "desc"
        }
       },
       "repeatDirection": "h",
       "targets": [
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "max by (namespace, shard) (thresher_buffered_bytes{namespace=~\"$namespace\", shard=~\"$shard\"}) / max by (namespace, shard) (thresher_max_buffered_bytes{namespace=~\"$namespace\", shard=~\"$shard\"})",
         "instant": false,
         "legendFormat": "{{shard}}",
         "range": true,
         "refId": "A"
        }
       ],
       "title": "Buffers in use",
       "transparent": false,
       "type": "timeseries"
      },
      {
       "datasource": {
        "type": "prometheus",
        "uid": "${datasource}"
       },
       "description": "Standing and embedded shards that answer.",
       "fieldConfig": {
        "defaults": {
         "custom": {
          "align": "auto",
          "inspect": false
         }
        },
        "overrides": [
         {
          "matcher": {
           "id": "byName",
           "options": "Value #A"
          },
          "properties": [
           {
            "id": "displayName",
            "value": "Uptime"
           },
           {
            "id": "unit",
            "value": "s"
           },
           {
            "id": "thresholds",
            "value": {
             "mode": "absolute",
             "steps": [
              {
               "color": "text",
               "value": null
              }
             ]
            }
           },
           {
            "id": "custom.cellOptions",
            "value": {
             "type": "color-text"
            }
           }
          ]
         },
         {
          "matcher": {
           "id": "byName",
           "options": "Value #B"
          },
          "properties": [
           {
            "id": "displayName",
            "value": "Jobs"
           },
           {
            "id": "unit",
            "value": "short"
           },
           {
            "id": "thresholds",
            "value": {
             "mode": "absolute",
             "steps": [
              {
               "color": "text",
               "value": null
              }
             ]
            }
           },
           {
            "id": "custom.cellOptions",
            "value": {
             "type": "color-text"
            }
           }
          ]
         },
         {
          "matcher": {
           "id": "byName",
           "options": "Value #C"
          },
          "properties": [
           {
            "id": "displayName",
            "value": "Rounds per second"
           },
           {
            "id": "unit",
            "value": "short"
           },
           {
            "id": "thresholds",
            "value": {
             "mode": "absolute",
             "steps": [
              {
               "color": "text",
               "value": null
              }
             ]
            }
           },
           {
            "id": "custom.cellOptions",
            "value": {
             "type": "color-text"
            }
           }
          ]
         }
        ]
       },
       "gridPos": {
        "h": 8,
        "w": 12,
        "x": 0,
        "y": 39
       },
       "id": 20,
       "options": {
        "cellHeight": "sm",
        "footer": {
         "countRows": false,
         "reducer": [],
         "show": false
        },
        "frameIndex": 0,
        "showHeader": true,
        "showTypeIcons": false
       },
       "repeatDirection": "h",
       "targets": [
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "(time() - max by (namespace, shard) (thresher_start_time_seconds{namespace=~\"$namespace\", shard=~\"$shard\"})) * on (namespace, shard) group_right max by (namespace, shard, version) (thresher_build_info{namespace=~\"$namespace\", shard=~\"$shard\"})",
         "format": "table",
         "instant": true,
         "legendFormat": "Uptime",
         "range": false,
         "refId": "A"
        },
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "max by (namespace, shard) (thresher_jobs{namespace=~\"$namespace\", shard=~\"$shard\"}) * on (namespace, shard) group_right max by (namespace, shard, version) (thresher_build_info{namespace=~\"$namespace\", shard=~\"$shard\"})",
         "format": "table",
         "instant": true,
         "legendFormat": "Jobs",
         "range": false,
         "refId": "B"
        },
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "sum by (namespace, shard) (rate(thresher_rounds_total{namespace=~\"$namespace\", shard=~\"$shard\"}[$__rate_interval])) * on (namespace, shard) group_right max by (namespace, shard, version) (thresher_build_info{namespace=~\"$namespace\", shard=~\"$shard\"})",
         "format": "table",
         "instant": true,
         "legendFormat": "Rounds per second",
         "range": false,
         "refId": "C"
        }
       ],
       "title": "Running shards",
       "transformations": [
        {
         "id": "merge",
         "options": {}
        },
        {
         "id": "organize",
         "options": {
          "excludeByName": {
           "Time": true
          }
         }
        }
       ],
       "transparent": false,
       "type": "table"
      },
      {
       "datasource": {
        "type": "prometheus",
        "uid": "${datasource}"
       },
       "description": "Summed over shards, so a fault that several see counts at each. The logs give causes.",
       "fieldConfig": {
        "defaults": {
         "custom": {
          "axisSoftMin": 0
         },
         "unit": "ops"
        },
        "overrides": []
       },
       "gridPos": {
        "h": 8,
        "w": 12,
        "x": 12,
        "y": 39
       },
       "id": 21,
       "options": {
        "legend": {
         "calcs": [],
         "displayMode": "list",
         "placement": "bottom",
         "showLegend": true
        },
        "tooltip": {
         "mode": "multi",
         "sort": "desc"
        }
       },
       "repeatDirection": "h",
       "targets": [
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "sum(rate(thresher_refusals_total{namespace=~\"$namespace\", shard=~\"$shard\"}[$__rate_interval]))",
         "instant": false,
         "legendFormat": "refusals",
         "range": true,
         "refId": "A"
        },
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "sum(rate(thresher_lost_workers_total{namespace=~\"$namespace\", shard=~\"$shard\"}[$__rate_interval]))",
         "instant": false,
         "legendFormat": "lost workers",
         "range": true,
         "refId": "B"
        },
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "sum(rate(thresher_rebuilt_jobs_total{namespace=~\"$namespace\", shard=~\"$shard\"}[$__rate_interval]))",
         "instant": false,
         "legendFormat": "rebuilt jobs",
         "range": true,
         "refId": "C"
        },
        {
         "datasource": {
          "type": "prometheus",
          "uid": "${datasource}"
         },
         "expr": "sum(rate(thresher_denied_connections_total{namespace=~\"$namespace\", shard=~\"$shard\"}[$__rate_interval]))",
         "instant": false,
         "legendFormat": "denied connections",
         "range": true,
         "refId": "D"
        }
       ],
       "title": "Faults",
       "transparent": false,
       "type": "timeseries"
      }
     ],
     "refresh": "30s",
     "schemaVersion": 42,
     "tags": [
      "thresher"
     ],
     "templating": {
      "list": [
       {
        "allowCustomValue": true,
        "auto": false,
        "auto_count": 30,
        "auto_min": "10s",
        "includeAll": false,
        "label": "Data source",
        "multi": false,
        "name": "datasource",
        "query": "prometheus",
        "skipUrlSync": false,
        "type": "datasource"
       },
       {
        "allValue": ".*",
        "allowCustomValue": true,
        "auto": false,
        "auto_count": 30,
        "auto_min": "10s",
        "current": {
         "text": "All",
         "value": "$__all"
        },
        "datasource": {
         "type": "prometheus",
         "uid": "${datasource}"
        },
        "description": "Of the shards, on Kubernetes.",
        "includeAll": true,
        "label": "Namespace",
        "multi": true,
        "name": "namespace",
        "query": "label_values(up{service=~\"thresher|thresher-embedded\"}, namespace)",
        "refresh": 2,
        "skipUrlSync": false,
        "sort": 7,
        "type": "query"
       },
       {
        "allValue": ".*",
        "allowCustomValue": true,
        "auto": false,
        "auto_count": 30,
        "auto_min": "10s",
        "current": {
         "text": "All",
         "value": "$__all"
        },
        "datasource": {
         "type": "prometheus",
         "uid": "${datasource}"
        },
        "description": "Applies to the figures of jobs.",
        "includeAll": true,
        "label": "Job",
        "multi": true,
        "name": "job",
        "query": "label_values(thresher_job_workers, job_name)",
        "refresh": 2,
        "skipUrlSync": false,
        "sort": 7,
        "type": "query"
       },
       {
        "allValue": ".*",
        "allowCustomValue": true,
        "auto": false,
        "auto_count": 30,
        "auto_min": "10s",
        "current": {
         "text": "All",
         "value": "$__all"
        },
        "datasource": {
         "type": "prometheus",
         "uid": "${datasource}"
        },
        "description": "Applies to the figures of shards.",
        "includeAll": true,
        "label": "Shard",
        "multi": true,
        "name": "shard",
        "query": "label_values(up{service=~\"thresher|thresher-embedded\"}, shard)",
        "refresh": 2,
        "skipUrlSync": false,
        "sort": 7,
        "type": "query"
       }
      ]
     },
     "time": {
      "from": "now-30m",
      "to": "now"
     },
     "timezone": "browser",
     "title": "thresher / fleet",
     "uid": "thresher-fleet"
    }
---
# Source: thresher/templates/monitoring.yaml
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: thresher
  labels:
    app.kubernetes.io/instance: thresher
    app.kubernetes.io/name: thresher
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: thresher
      app.kubernetes.io/instance: "thresher"
  podMetricsEndpoints:
    - port: metrics
      interval: 15s
      relabelings:
        - {targetLabel: service, replacement: thresher}
        - {targetLabel: shard, sourceLabels: [__meta_kubernetes_pod_label_thresher_shard]}
        - {targetLabel: namespace, sourceLabels: [__meta_kubernetes_namespace]}
---
# Source: thresher/templates/monitoring.yaml
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: thresher-embedded
  labels:
    app.kubernetes.io/instance: thresher
    app.kubernetes.io/name: thresher
spec:
  selector:
    matchLabels:
      thresher/embedded: "true"
  podMetricsEndpoints:
    - port: shard-metrics
      interval: 15s
      relabelings:
        - {targetLabel: service, replacement: thresher-embedded}
        - {targetLabel: shard, sourceLabels: [__meta_kubernetes_pod_name]}
        - {targetLabel: namespace, sourceLabels: [__meta_kubernetes_namespace]}
---
# Source: thresher/templates/monitoring.yaml
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: thresher
  labels:
    app.kubernetes.io/instance: thresher
    app.kubernetes.io/name: thresher
spec:
  # Prometheus rules. Each has an entry in docs/reference/runbook.md and a test in tests/dashboards.
  # A job is known by its namespace, client and name, of which the first two may be absent.
  groups:
    - name: thresher-jobs
      rules:
        # `unless` also catches a job that has never made a step.
        - alert: ThresherJobStalled
          expr: |
            max by (namespace, client, job_name) (thresher_job_workers)
            unless
            sum by (namespace, client, job_name) (rate(thresher_job_steps_total[5m])) > 0
          for: 5m
          labels:
            severity: warning
          annotations:
            summary: Job {{ $labels.job_name }} is running but commits no steps.
            runbook: docs/reference/runbook.md#thresherjobstalled
  
        # In time to act before the workers' default timeout of 300 s ends the job.
        - alert: ThresherJobWaitingForRank
          expr: max by (namespace, client, job_name, rank) (thresher_job_waiting_seconds) > 120
          labels:
            severity: critical
          annotations:
            summary: >-
              Job {{ $labels.job_name }} has been waiting for rank {{ $labels.rank }}
              for {{ $value | humanizeDuration }}.
            runbook: docs/reference/runbook.md#thresherjobwaitingforrank
  
        - alert: ThresherTooFewWorkers
          expr: |
            max by (namespace, client, job_name) (thresher_job_workers)
            < max by (namespace, client, job_name) (thresher_job_min_workers)
          for: 2m
          labels:
            severity: critical
          annotations:
            summary: Job {{ $labels.job_name }} has {{ $value }} members, and is waiting for more.
            runbook: docs/reference/runbook.md#threshertoofewworkers
  
        - alert: ThresherWorkersDropped
          expr: |
            sum by (namespace, client, job_name, cause) (increase(thresher_job_drops_total{cause!="left"}[15m]))
            > 10
          labels:
            severity: warning
          annotations:
            summary: "Job {{ $labels.job_name }} keeps losing workers: {{ $labels.cause }}."
            runbook: docs/reference/runbook.md#thresherworkersdropped
  
        - alert: ThresherBrokenWorker
          expr: |
            max by (namespace, client, job_name) (thresher_job_broken_rank)
            and
            sum by (namespace, client, job_name) (increase(thresher_job_broken_changes_total[15m])) > 0
          labels:
            severity: warning
          annotations:
            summary: Job {{ $labels.job_name }} has dropped a broken change of rank {{ $value }}.
            runbook: docs/reference/runbook.md#thresherbrokenworker
  
        # The target is averaged over the same window as the density, since a warm-up moves it.
        - alert: ThresherDensityOffTarget
          expr: |
            abs(
              sum by (namespace, client, job_name) (rate(thresher_job_selected_values_total[5m]))
              / sum by (namespace, client, job_name) (rate(thresher_job_offered_values_total[5m]))
              / max by (namespace, client, job_name) (avg_over_time(thresher_job_target_density_ratio[5m]))
              - 1
            ) > 0.25
          for: 15m
          labels:
            severity: warning
          annotations:
            summary: The density of job {{ $labels.job_name }} is more than 25% off its target.
            runbook: docs/reference/runbook.md#thresherdensityofftarget
  
        - alert: ThresherStraggler
          expr: |
            sum by (namespace, client, job_name, rank) (rate(thresher_job_rank_lag_seconds_total[5m]))
            > 0.2
          for: 10m
          labels:
            severity: warning
          annotations:
            summary: >-
              Job {{ $labels.job_name }} loses {{ $value | humanizePercentage }} of its time
              to rank {{ $labels.rank }}.
            runbook: docs/reference/runbook.md#thresherstraggler
  
        # A healthy residual grows too: during a warm-up, and until each value has had a few turns,
        # which come about every 1 / density steps.
        - alert: ThresherResidualGrowing
          expr: |
            max by (namespace, client, job_name) (avg_over_time(thresher_job_residual_norm[10m]))
            > 1.5 * max by (namespace, client, job_name) (avg_over_time(thresher_job_residual_norm[10m] offset 30m))
            and
            max by (namespace, client, job_name) (thresher_job_steps_total * thresher_job_target_density_ratio) > 10
            unless
            max by (namespace, client, job_name) (changes(thresher_job_target_density_ratio[40m])) > 0
          for: 45m
          labels:
            severity: warning
          annotations:
            summary: The residual of job {{ $labels.job_name }} keeps growing.
            runbook: docs/reference/runbook.md#thresherresidualgrowing
  
    - name: thresher-shards
      rules:
        # The job trains on, so nothing else shows that it would be lost with its workers.
        - alert: ThresherKeeperFailing
          expr: max by (namespace, shard, client, job_name) (thresher_kept_failing) == 1
          for: 2m
          labels:
            severity: critical
          annotations:
            summary: The keeper at {{ $labels.shard }} cannot store job {{ $labels.job_name }}.
            runbook: docs/reference/runbook.md#thresherkeeperfailing
  
        # A pod that cannot be scheduled is no target at all, so this looks back for missing ones.
        - alert: ThresherShardDown
          expr: |
            max by (namespace, shard) (present_over_time(up{service="thresher"}[30m]))
            unless
            max by (namespace, shard) (up{service="thresher"}) == 1
          for: 2m
          labels:
            severity: critical
          annotations:
            summary: Shard {{ $labels.shard }} is down, and its jobs are waiting for it.
            runbook: docs/reference/runbook.md#threshersharddown
  
        # The subquery follows a shard from pod to pod, whose series differ in other labels.
        - alert: ThresherShardRestarting
          expr: |
            changes(max by (namespace, shard) (thresher_start_time_seconds{service="thresher"})[30m:30s])
            >= 3
          labels:
            severity: warning
          annotations:
            summary: Shard {{ $labels.shard }} has restarted {{ $value }} times in 30 minutes.
            runbook: docs/reference/runbook.md#threshershardrestarting
